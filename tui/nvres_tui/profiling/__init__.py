"""Profiling a running job, for `nvres profile` and the dashboard. Start at `capture.py`."""
