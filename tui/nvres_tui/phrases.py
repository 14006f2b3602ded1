"""Words that the commands and the dashboard share."""

from nvres.wire.views import Restart

HOW = {
    "in_process": "in the same processes",
    "replaced": "with processes replaced",
    "all_processes": "with all processes started anew",
}


def measured_until(restart: Restart) -> str:
    """What `restart.seconds` measures. It grows once every rank has finished a step."""
    if restart.phases.first_step is not None:
        return "until the first step"
    if restart.how == "all_processes":
        return "until the processes started"
    return "until the ranks ran again"
