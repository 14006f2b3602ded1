"""Restarting a function in place. `protocol.py` decides, and the other modules act."""
