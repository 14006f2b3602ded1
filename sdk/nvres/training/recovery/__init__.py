"""Finds the newest consistent state after a restart, and brings it to every rank."""
