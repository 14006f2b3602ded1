import os
import sys

import click

from nvres_collector.journal import layout, recorded_runs
from nvres_tui.commands import options
from nvres_tui.commands.runs import find_run
from nvres_tui.commands.status import print_status
from nvres_tui.live_jobs import NoJob


@click.command()
@options.job_argument
@click.option("--once", is_flag=True, help="Print a plain snapshot, as when output is piped.")
@click.option("--readonly", is_flag=True, help="Turn the actions off.")
@click.option("--ascii", "ascii_only", is_flag=True, help="Draw with ASCII alone.")
@click.option("--replay", is_flag=True, help="Play JOB's last run, or a journal file.")
def top(job: str | None, once: bool, readonly: bool, ascii_only: bool, replay: bool) -> None:
    """Open the dashboard.

    JOB is a job's name, a run from `nvres jobs`, or a collector's HOST:PORT.
    """
    if once or not _has_screen():
        print_status(job)
    elif replay or (job and layout.is_journal_name(job)):
        from nvres_tui.sources.replay import Replay

        source = Replay(find_run(job).journal())
        from nvres_tui.dashboard import show

        show(source, ascii_only=ascii_only)
    else:
        from nvres_tui.dashboard import show_live

        try:
            show_live(job, readonly=readonly, ascii_only=ascii_only)
        except NoJob as error:
            runs = recorded_runs()[0].values()
            if last := next((run for run in runs if job in (None, run.job, run.run)), None):
                raise NoJob(
                    f"{error}; `nvres-top --replay {last.run}` plays the last run"
                ) from None
            raise


def _has_screen() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
