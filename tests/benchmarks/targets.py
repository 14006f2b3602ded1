"""Prints figures beside their targets."""

import sys


class Targets:
    """Use as a context manager: the benchmark exits 1 if a target was missed."""

    def __enter__(self):
        self.missed = 0
        return self

    def __exit__(self, kind, *_):
        if kind is None and self.missed:
            sys.exit(1)

    def note(self, what, figure):
        print(f"       {what}: {figure}", flush=True)

    def at_most(self, what, value, limit, unit=""):
        self._judge(what, value, f"at most {limit:g}{unit}", unit, value <= limit)

    def at_least(self, what, value, limit, unit=""):
        self._judge(what, value, f"at least {limit:g}{unit}", unit, value >= limit)

    def _judge(self, what, value, target, unit, met):
        self.missed += not met
        print(f"{'met   ' if met else 'MISSED'} {what}: {value:.3g}{unit} ({target})", flush=True)
