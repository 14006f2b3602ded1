"""`nvres hosts`: each host's record over all runs, and those to leave out of the next."""

import time

import click

from nvres.wire.text import counted
from nvres_collector.journal.host_records import HostStanding, standings
from nvres_collector.journal.host_store import remembered_runs
from nvres_tui.commands import json_option
from nvres_tui.output import duration, fault_counts, print_json, print_lines, print_note, table

_MOST_BLAMELESS = 32
_COLUMNS = (
    "HOST",
    "STATE",
    "RUNS",
    "TIME",
    "FAULTS",
    "SLOW FOR",
    "FAILED CHECKS",
    "FAILED PREFLIGHTS",
    "EVICTIONS",
    "WHY",
)


@click.command()
@click.option("--bad", is_flag=True, help="Print only the bad hosts, for sbatch --exclude.")
@json_option
def hosts(bad: bool, as_json: bool) -> None:
    """Show each host's record over all runs."""
    runs, problems = remembered_runs()
    for problem in problems:
        print_note(f"leaving out a run: {problem}")
    records = [each for each in standings(runs, time.time()) if each.bad or not bad]
    if as_json:
        print_json({"schema": 1, "hosts": records})
    elif bad:
        _print_list(records)
    elif records:
        shown = records[: sum(map(_has_history, records)) + _MOST_BLAMELESS]
        print_lines(table(_COLUMNS, [_row(each) for each in shown]))
        if hidden := len(records) - len(shown):
            print_note(f"{counted(hidden, 'more host')} without a fault left out; --json has all")
    else:
        print_note("no run has recorded a host; demos and simulations don't count")


def _print_list(records: list[HostStanding]) -> None:
    """The shell splits and expands what is printed here, so an odd name is never printed."""
    for each in records:
        if each.name is None:
            print_note(f"{each.host!r} is bad, and is left out since that is no name for a node")
    if names := sorted({each.name for each in records if each.name}):
        print_lines([",".join(names)])


def _has_history(host: HostStanding) -> bool:
    return bool(host.why or host.faults or host.slow_seconds)


def _row(host: HostStanding) -> tuple[object, ...]:
    return (
        host.host,
        "bad" if host.bad else "ok",
        host.runs,
        duration(host.seconds),
        fault_counts(host.faults),
        duration(host.slow_seconds) if host.slow_seconds else None,
        host.failed_checks or None,
        host.failed_preflights or None,
        host.evictions or None,
        host.why,
    )
