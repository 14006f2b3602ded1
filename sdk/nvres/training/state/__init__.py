"""What the state of training is, and how it is read from and loaded into a script's objects."""
