"""Loops that a seed composes from idioms, run once as plain torch and once with nvres and faults.

`plans.py` picks the idioms and the faults, `loop.py` and `data.py` are the script, `rank.py` runs
it, and `compare.py` judges. `make differential` runs 2,000.
"""
