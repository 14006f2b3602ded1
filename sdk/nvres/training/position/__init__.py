"""Where a script is in its loops and its data, and how it comes back there after a restart."""
