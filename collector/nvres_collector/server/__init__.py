"""The shell round the core: the socket, the clock, the journal and the metrics."""

from nvres_collector.server.startup import serve, serve_job

__all__ = ["serve", "serve_job"]
