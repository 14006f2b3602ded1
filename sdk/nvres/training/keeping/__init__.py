"""`--keep-progress`: a survivor of a fault writes the trainer's checkpoint for the next start.

`keeper.py` decides when, `folder.py` has the files, and `batches.py` the place in the data. The
other two know one trainer each, and are all that uses its private parts.
"""
