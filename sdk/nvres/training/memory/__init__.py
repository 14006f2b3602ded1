"""Keeps the last step boundary's state in memory, in this process and with its peers."""
