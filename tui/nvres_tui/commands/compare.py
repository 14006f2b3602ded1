"""`nvres compare`: what changed between two runs, and a gate for a CI job."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nvres.wire.errors import NvresError, UsageError
from nvres_collector.journal import Journal, recorded_runs
from nvres_tui.commands import json_option
from nvres_tui.commands.runs import find_run, is_csv_file
from nvres_tui.output import print_json, print_lines, print_note

if TYPE_CHECKING:
    from nvres_tui.comparison import Comparison


def _percentage(text: str) -> float:
    if not 0 <= (number := float(text.removesuffix("%"))) < math.inf:
        raise ValueError(f"{text} is not a percentage of 0 or more")
    return number


@click.command()
@click.argument("names", nargs=-1, metavar="RUN RUN")
@click.option(
    "--fail-above",
    type=_percentage,
    metavar="PERCENT",
    help="Exit 1 if the second's step is slower by more than this, and 2 if that can't be told.",
)
@json_option
def compare(names: tuple[str, ...], fail_above: float | None, as_json: bool) -> None:
    """Say what changed between two runs.

    RUN is a run from `nvres jobs`, a job's name for its latest run, a journal, or a CSV of timings.
    """
    if len(names) != 2:
        raise UsageError("name two runs, as in `nvres compare OLD NEW`; `nvres jobs` lists them")
    from nvres_tui import comparison

    with ExitStack() as stack:
        sources = [_open(name, stack, fail_above is not None) for name in names]
        _refuse_one_run(names, sources)
        found = comparison.compare(sources, fail_above)
    if as_json:
        print_json(found)
    else:
        print_lines(comparison.lines(found))
    _end_with_gate(found)


def _open(name: str, stack: ExitStack, is_gate: bool) -> Journal | Path:
    if is_csv_file(name):
        return Path(name)
    if not name:  # As from a variable that is not set. It would mean the latest run of all.
        raise UsageError("a RUN is empty; `nvres jobs` lists the runs")
    try:
        return stack.enter_context(find_run(name).journal())
    except NvresError as error:
        if is_gate:  # Its exit code 1 is for a slower step.
            raise UsageError(str(error)) from None
        raise


def _refuse_one_run(names: tuple[str, ...], sources: list[Journal | Path]) -> None:
    """A job's name means its latest run, so a gate could hold a run against itself unawares."""
    records = [each.record() for each in sources if isinstance(each, Journal)]
    if len(records) == 2 and records[0].run == records[1].run and records[0].job in names:
        job, run = records[0].job, records[0].run
        others = (e.run for e in recorded_runs()[0].values() if e.job == job and e.run != run)
        hint = f"try `nvres compare {before} {run}`" if (before := next(others, "")) else None
        raise UsageError(f"both are the run {run}; {hint or f'{job} has no other'}")


def _end_with_gate(found: "Comparison") -> None:
    if (gate := found.gate) is None:
        return
    if gate.result == "failed":
        raise NvresError(gate.why)
    if gate.result == "unknown":
        raise UsageError(f"cannot judge: {gate.why}")
    print_note(f"passed: {gate.why}")
