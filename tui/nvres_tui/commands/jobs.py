import click
from msgspec import Struct

from nvres.wire.address import Address
from nvres.wire.text import counted
from nvres.wire.views import ENDED_STATES, JobState, JobSummary
from nvres_collector.journal import RunRecord, recorded_runs
from nvres_tui.commands import options, output
from nvres_tui.live_jobs import survey

_MOST_ENDED = 20


class _Entry(Struct, frozen=True):
    job: str
    run: str
    state: JobState
    live: bool
    started: float
    generation: int
    world_size: int
    collector: str | None = None
    journal: str | None = None


@click.command()
@click.argument("collector", required=False, metavar="[HOST:PORT]")
@click.option("--all", "every", is_flag=True, help=f"List more than {_MOST_ENDED} past runs.")
@options.json_option
def jobs(collector: str | None, every: bool, as_json: bool) -> None:
    """List running jobs, then past runs."""
    found = survey(collector and str(Address.parse(collector)))
    runs, unreadable = ({}, {}) if collector else recorded_runs()
    if found.address and found.problems and not runs:
        raise found.problems[0]
    for problem in (*found.problems, *unreadable.values()):
        output.print_note(str(problem))
    paths = {record.run: str(path) for path, record in runs.items()}
    known = {record.run: _entry(record, None, paths) for record in runs.values()}
    for live in found.jobs:
        address = None if live.is_over else str(live.address)
        known[live.summary.run] = _entry(live.summary, address, paths)
    entries = sorted(known.values(), key=lambda entry: (not entry.live, -entry.started))
    if as_json:
        output.print_json({"schema": 1, "jobs": entries})
    elif entries:
        shown = entries if every else entries[: sum(e.live for e in entries) + _MOST_ENDED]
        header = ("JOB", "STATE", "RANKS", "GENERATION", "STARTED", "RUN", "COLLECTOR")
        output.print_lines(output.table(header, [_row(entry) for entry in shown]))
        if hidden := len(entries) - len(shown):
            output.print_note(f"{counted(hidden, 'older run')} left out; add --all")
    else:
        output.print_note("no job is running or recorded; try `nvres demo`")


def _entry(of: JobSummary | RunRecord, collector: str | None, paths: dict[str, str]) -> _Entry:
    return _Entry(
        job=of.job,
        run=of.run,
        state=of.state,
        live=collector is not None,
        started=of.started,
        generation=of.generation,
        world_size=of.world_size,
        collector=collector,
        journal=paths.get(of.run),
    )


def _row(entry: _Entry) -> tuple[object, ...]:
    is_known = entry.live or entry.state in ENDED_STATES
    state = entry.state if is_known else "no collector"
    started = output.moment(entry.started)
    return entry.job, state, entry.world_size, entry.generation, started, entry.run, entry.collector
