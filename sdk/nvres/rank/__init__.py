"""A process's one connection to the collector."""
