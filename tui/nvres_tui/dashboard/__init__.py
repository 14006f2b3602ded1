"""The dashboard, `nvres-top`. `screen.py` joins its parts, and `actions.py` lists its keys."""

import codecs
import gc
import sys

from nvres_tui.dashboard.app import Dashboard, JobDirectory
from nvres_tui.dashboard.terminal import run_until_hangup
from nvres_tui.live_jobs import LiveJob, as_address, candidates, survey
from nvres_tui.sources import Source
from nvres_tui.sources.live import LiveSource

__all__ = ["show", "show_live"]

_OBJECTS_BETWEEN_COLLECTIONS = 30_000


def show(source: Source, *, ascii_only: bool = False) -> None:
    """Runs the dashboard on one source, such as a replay, until the user quits. Closes it."""
    _run(source, None, ascii_only)


def show_live(job: str | None = None, *, readonly: bool = False, ascii_only: bool = False) -> None:
    """`job` is a name or an address. With several jobs to choose from, a picker opens.

    Raises `NvresError`, before it touches the terminal, if there is nothing to show.
    """
    jobs = candidates(survey(job), job)

    def connect(chosen: LiveJob) -> Source:
        return LiveSource(chosen, readonly=readonly)

    directory = JobDirectory(jobs, lambda: survey(job if as_address(job) else None).jobs, connect)
    _run(connect(jobs[0]) if len(jobs) == 1 else None, directory, ascii_only)


def _run(source: Source | None, directory: JobDirectory | None, ascii_only: bool) -> None:
    ascii_only = ascii_only or codecs.lookup(sys.stdout.encoding).name != "utf-8"
    app = Dashboard(source, directory, ascii_only=ascii_only)
    # Each repaint makes thousands of short-lived objects, and collections would delay the keys.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # A thread that fetches a frame needs the GIL several times, and a repaint keeps it this long.
    sys.setswitchinterval(0.001)
    run_until_hangup(app)
    if app.return_code:
        raise SystemExit(app.return_code)
