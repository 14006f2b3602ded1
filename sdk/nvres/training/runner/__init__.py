"""The ready-made loop."""
