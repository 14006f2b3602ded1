"""What opens on top of the job screen, or before it."""
