"""Restarts a function in place, by carrying out what `rank/protocol.py` decides."""
