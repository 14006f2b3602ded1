"""The collector: a server shell round a pure core."""
