"""Snapshots: each rank's whole state in memory that its agent holds, with a copy on another host.

`writer.py` takes them when `schedule.py` says, and `reader.py` brings them back after a restart.
"""
