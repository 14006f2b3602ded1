"""Who runs, and what restarts. Messages and the time go in, and actions come out.

Read `phases` and then `protocol` for the restart protocol. What has been decided is a `JobState`,
whose parts alter their own fields through a log of `changes`, and never in any other way.
"""
