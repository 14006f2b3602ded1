"""What is wrong with a job, and what that costs. It uses no socket, thread, clock or file.

Timings pass from `intake` through `alignment`, `comparison` and `statistics` into `measurements`.
The `scorer` drives that, and gives the `evidence` to the `detectors`, whose `findings` get ids.
"""
