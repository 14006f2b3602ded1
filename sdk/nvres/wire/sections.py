"""Names of sections that mean something to the collector too."""

TRANSFERS = "transfers"
"""Waits for sends and receives, kept apart from collectives since they hold a pipeline's bubble."""
