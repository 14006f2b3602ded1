"""From a command to the running application, and back with the terminal as it was."""

import codecs
import gc
import sys

from nvres_tui.dashboard.app import Dashboard, Directory
from nvres_tui.dashboard.terminal import run_until_hangup
from nvres_tui.live_jobs import LiveJob, as_address, candidates, survey
from nvres_tui.sources.base import Source
from nvres_tui.sources.live import LiveSource

_OBJECTS_BETWEEN_COLLECTIONS = 30_000


def run(source: Source | None, directory: Directory | None = None, *, ascii_only: bool) -> None:
    ascii_only = ascii_only or codecs.lookup(sys.stdout.encoding).name != "utf-8"
    app = Dashboard(source, directory, ascii_only=ascii_only)
    # Each repaint makes thousands of short-lived objects, and collections would delay the keys.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    run_until_hangup(app)
    if app.return_code:
        raise SystemExit(app.return_code)


def run_live(job: str | None, *, readonly: bool, ascii_only: bool) -> None:
    jobs = candidates(survey(job), job)

    def connect(chosen: LiveJob) -> Source:
        return LiveSource(chosen, readonly=readonly)

    directory = Directory(jobs, lambda: survey(job if as_address(job) else None).jobs, connect)
    run(connect(jobs[0]) if len(jobs) == 1 else None, directory, ascii_only=ascii_only)
