"""`nvres-run` on one node: the launcher, its keeper, and what runs round each worker."""
