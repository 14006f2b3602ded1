"""`nvres-run` on one node: its arguments, its rendezvous, and the starting of its workers."""
