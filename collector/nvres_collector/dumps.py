"""Reads a folder of flight-recorder dumps, as plain data."""
