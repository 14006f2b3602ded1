"""The one process on each host that speaks for it. It loads no torch.

It reports the exits of ranks, ends those that cannot end themselves, has a launcher start workers,
relays the ranks' messages and holds their snapshots. `nvres-run` starts it, or else the host's
first rank. Whoever started it also replaces it, and the job goes on meanwhile.
"""
