"""`nvres doctor`: checks this machine, and says how to fix what it finds."""
