"""Bounds on what crosses the wire. Senders clip to them, and the decoder refuses the rest."""

MESSAGE_BYTES = 256 * 1024
"""The size of a message to the collector. Its answers may be larger."""
ANSWER_BYTES = 128 * 1024 * 1024
NAME_CHARS = 128
LINE_CHARS = 1_000
TEXT_CHARS = 16_000
LAST_LINES = 40
LAST_LINES_CHARS = 4_000
"""Of a dead rank's output, in its restart's record."""
ENDED_OUTPUTS = 2
"""For each rank of a host, the output of so many ended processes is kept there."""
SECTIONS = 64
"""Distinct section names in one process, and in one job."""
STEPS_PER_BATCH = 64
PROCESS_GROUPS = 32
ASSIGNMENT_KEYS = 16
HEALTH_CHECKS = 32
VERSIONS = 32
"""Packages and drivers whose versions are recorded, for one process and for one job."""
RANKS = 131_072
RANKS_PER_NUMBERING = 32_768
WORKERS_PER_NODE = 1_024
NOTICES = 16
"""Lines for a job's output that may wait to be printed."""
ALERT_URLS = 16
"""For one job, and for a standalone collector itself."""
URL_CHARS = 2_000
UNSENT_ALERTS = 50
"""Of one job. The oldest gives way."""
JOBS = 256
PROCESSES = 262_144
"""Ranks and nodes of all jobs on one collector."""
MESSAGES_PER_SECOND = 1_000
"""The rate for one connection. A request about a large job counts as many messages."""
OPERATIONS = 48
"""In one rank's `Recording`. The next three are for each of them, and for each group."""
SHAPES = 4
DIMENSIONS = 8
RANGES = 256
