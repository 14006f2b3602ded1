"""What runs inside a Python worker, before and around the user's program."""
