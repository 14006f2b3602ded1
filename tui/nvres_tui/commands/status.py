import click
import msgspec

from nvres.wire.views import ENDED_STATES
from nvres_tui.commands import options
from nvres_tui.commands.output import print_json, print_lines
from nvres_tui.commands.runs import find_run
from nvres_tui.commands.wording import snapshot_lines


@click.command()
@options.job_argument
@options.json_option
def status(job: str | None, as_json: bool) -> None:
    """Print one snapshot; for a job that has ended, its last."""
    print_status(job, as_json)


def print_status(job: str | None, as_json: bool = False) -> None:
    run = find_run(job)
    snapshot = run.snapshot()
    is_live = run.live is not None and snapshot.state not in ENDED_STATES
    if as_json:
        print_json(msgspec.structs.asdict(snapshot) | {"live": is_live})
    else:
        print_lines(snapshot_lines(snapshot, is_live))
