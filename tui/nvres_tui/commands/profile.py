"""`nvres profile`: profiles a few steps of a running job, and says where a rank loses time."""

from pathlib import Path

import click

from nvres.wire import profiles
from nvres.wire.errors import UsageError
from nvres_collector.journal import layout
from nvres_tui.commands import job_argument, json_option, rank_list
from nvres_tui.live_jobs import pick_job
from nvres_tui.output import print_json, print_lines, print_note
from nvres_tui.profiling.capture import DEFAULT_STEPS, take_profile
from nvres_tui.profiling.summary import summary_lines
from nvres_tui.profiling.traces import writable


@click.command()
@job_argument
@click.option(
    "--ranks",
    type=rank_list(profiles.MOST_RANKS),
    metavar="RANKS",
    help="The ranks to profile, such as 0-3,7. By default, the worst rank and a typical peer.",
)
@click.option(
    "--steps",
    type=click.IntRange(1, profiles.MOST_STEPS),
    default=DEFAULT_STEPS,
    show_default=True,
    metavar="N",
    help="How many steps to record.",
)
@click.option(
    "-o",
    "--output",
    required=True,
    type=Path,
    metavar="FILE",
    help="Where to write the trace for Perfetto. A name that ends in .gz is compressed.",
)
@json_option
def profile(
    job: str | None, ranks: tuple[int, ...] | None, steps: int, output: Path, as_json: bool
) -> None:
    """Profile a few steps of a running job."""
    if job and layout.is_journal_name(job):
        raise UsageError(f"{job} is a journal; name a running job, as `nvres jobs` lists them")
    writable(output)
    told: set[str] = set()

    def tell(doing: str) -> None:
        if doing not in told:
            told.add(doing)
            print_note(doing)

    summary = take_profile(pick_job(job), ranks or (), steps, output, tell)
    if as_json:
        print_json(summary)
    else:
        print_lines(summary_lines(summary))
