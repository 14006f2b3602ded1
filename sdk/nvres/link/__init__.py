"""How a rank or an agent reaches the collector."""
