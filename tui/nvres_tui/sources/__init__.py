"""Where the dashboard gets its frames: a live collector, or a journal."""
