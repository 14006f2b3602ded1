"""`--keep-progress`: a survivor of a fault writes the trainer's checkpoint for the next start.

`keeper.py` decides when, `folder.py` has the files, and `batches.py` the place in the data.
`signals.py` protects the writing. `sharded.py` takes snapshots instead, where no rank has the whole
state. `transformers.py` and `lightning.py` know one trainer each.
"""
