"""Loops that a seed composes from idioms, run once as plain torch and once with nvres and faults.

`plans.py` picks the idioms and the faults, `loop.py` and `data.py` are the script, `rank.py` runs
it, and `compare.py` judges. `make differential` runs 2,000.

A tenth of the loops have four ranks, and the rest two. They are short, and many write weights by
hand or work after their update, so they go back to a checkpoint far more often than a usual loop.
"""
