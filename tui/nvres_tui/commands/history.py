"""`nvres jobs` and `events`: which runs there have been, and what happened in one."""

import time
from collections.abc import Iterator
from contextlib import suppress

import click
from msgspec import Struct
from msgspec.structs import asdict

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.operator import Events, GetEvents
from nvres.wire.text import counted, fold_stack
from nvres.wire.views import ENDED_STATES, Event, JobSummary, RunState
from nvres_collector.journal import RunRecord, recorded_runs
from nvres_tui.client import Refusal, Unreachable
from nvres_tui.commands import job_argument, json_option
from nvres_tui.commands.runs import RunReader, find_run
from nvres_tui.live_jobs import survey
from nvres_tui.output import indented, local_time, print_json, print_lines, print_note, table

_MOST_ENDED = 20
_POLL_SECONDS = 0.25
_RECONNECT_SECONDS = 20.0
"""How long to wait for a collector that died to be started again."""


class _ListedRun(Struct, frozen=True):
    job: str
    run: str
    state: RunState
    live: bool
    started: float
    generation: int
    world_size: int
    collector: str | None = None
    journal: str | None = None


@click.command()
@click.argument("collector", required=False, metavar="[HOST:PORT]")
@click.option("--all", "every", is_flag=True, help=f"List more than {_MOST_ENDED} past runs.")
@json_option
def jobs(collector: str | None, every: bool, as_json: bool) -> None:
    """List running jobs, then past runs."""
    found = survey(collector and str(Address.parse(collector)))
    runs, unreadable = ({}, {}) if collector else recorded_runs()
    if found.address and found.problems and not runs:
        raise found.problems[0]
    for problem in (*found.problems, *unreadable.values()):
        print_note(str(problem))
    paths = {record.run: str(path) for path, record in runs.items()}
    known = {record.run: _listed_run(record, None, paths) for record in runs.values()}
    for live in found.jobs:
        address = None if live.is_over else str(live.address)
        known[live.summary.run] = _listed_run(live.summary, address, paths)
    entries = sorted(known.values(), key=lambda entry: (not entry.live, -entry.started))
    if as_json:
        print_json({"schema": 1, "jobs": entries})
    elif entries:
        shown = entries if every else entries[: sum(e.live for e in entries) + _MOST_ENDED]
        header = ("JOB", "STATE", "RANKS", "GENERATION", "STARTED", "RUN", "COLLECTOR")
        print_lines(table(header, [_run_row(entry) for entry in shown]))
        if hidden := len(entries) - len(shown):
            print_note(f"{counted(hidden, 'older run')} left out; add --all")
    else:
        print_note("no job is running or recorded; try `nvres demo`")


def _listed_run(
    of: JobSummary | RunRecord, collector: str | None, paths: dict[str, str]
) -> _ListedRun:
    return _ListedRun(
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


def _run_row(entry: _ListedRun) -> tuple[object, ...]:
    is_known = entry.live or entry.state in ENDED_STATES
    state = entry.state if is_known else "no collector"
    started = local_time(entry.started)
    return entry.job, state, entry.world_size, entry.generation, started, entry.run, entry.collector


@click.command()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--details", is_flag=True, help="Add tracebacks and evidence.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each event.")
def events(job: str | None, follow: bool, details: bool, as_json: bool) -> None:
    """Print a job's timeline."""
    for event in _timeline(find_run(job), follow):
        if as_json:
            print_json({"schema": 1, **asdict(event)})
            continue
        line = f"{local_time(event.time)}  gen {event.generation}  {event.kind:8} {event.text}"
        more = indented(fold_stack(event.detail)) if details and event.detail else ()
        print_lines([line, *more])


def _timeline(run: RunReader, follow: bool) -> Iterator[Event]:
    """The journal has all events, and the collector has the newest."""
    last = 0
    for event in _recorded(run, last):
        last, follow = event.number, follow and not _is_the_end(event)
        yield event
    if run.live is None:
        return
    answered_at = time.monotonic()
    with run.live.client() as client:
        while True:
            try:
                latest = client.ask(GetEvents(run.live.summary.run, last), Events).events
                answered_at, is_last = time.monotonic(), not follow or any(map(_is_the_end, latest))
            except (Unreachable, Refusal):
                is_last, latest = run.has_ended(), tuple(_recorded(run, last))
                may_come_back = follow and time.monotonic() - answered_at < _RECONNECT_SECONDS
                if not (is_last or may_come_back):
                    raise
            if latest and latest[0].number > last + 1:
                missed = counted(latest[0].number - last - 1, "earlier event")
                print_note(f"{missed} can be read only in the journal on the collector's host")
            yield from latest
            last = latest[-1].number if latest else last
            if is_last:
                return
            time.sleep(_POLL_SECONDS)


def _recorded(run: RunReader, after: int) -> Iterator[Event]:
    """While the collector answers, a journal that can't be read is no reason to fail."""
    with suppress(*([NvresError] if run.live else [])), run.journal() as journal:
        yield from journal.events(after)


def _is_the_end(event: Event) -> bool:
    """The job's state cannot tell: it is `failed` before the event that gives the cause."""
    return event.kind == "job" and event.text.startswith(("finished", "failed"))
