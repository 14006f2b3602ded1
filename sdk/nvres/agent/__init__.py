"""The one process on each host that speaks for it: it watches, ends and starts ranks."""
