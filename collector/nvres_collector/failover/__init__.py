"""A collector that can be replaced by one on another host. The store is handed in from outside."""
