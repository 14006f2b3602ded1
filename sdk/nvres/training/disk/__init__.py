"""Checkpoints on disk: the folder that holds them, their contents, and writing them unnoticed."""
