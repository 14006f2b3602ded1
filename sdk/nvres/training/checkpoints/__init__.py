"""Checkpoints on disk: their format, and when and how they are saved."""
