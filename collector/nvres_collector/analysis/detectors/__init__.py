"""One detector for each kind of finding."""

DETECTORS = (
    "hang",
    "unhealthy",
    "slow_rank",
    "slow_input",
    "stage_imbalance",
    "uneven_work",
    "job_slowdown",
)
