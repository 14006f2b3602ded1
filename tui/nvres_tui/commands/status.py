"""`nvres top`, `status` and `stacks`: what a job is doing now."""

import os
import sys
import time

import click
import msgspec

from nvres.wire.errors import NvresError
from nvres.wire.operator import GetSnapshot, GetStacks, SnapshotAnswer, Stacks
from nvres.wire.text import fold_stack, name_ranks
from nvres.wire.views import ENDED_STATES, Finding, StackGroup
from nvres_collector.journal import layout, recorded_runs
from nvres_tui.commands import job_argument, json_option, positive_seconds
from nvres_tui.commands.runs import find_run
from nvres_tui.live_jobs import NoJob, pick_job
from nvres_tui.output import (
    MOST_RANKS,
    finding_lines,
    indented,
    print_json,
    print_lines,
    snapshot_lines,
)

_POLL_SECONDS = 0.1


@click.command()
@job_argument
@click.option("--once", is_flag=True, help="Print a plain snapshot, as when output is piped.")
@click.option("--readonly", is_flag=True, help="Turn the actions off.")
@click.option("--ascii", "ascii_only", is_flag=True, help="Draw with ASCII alone.")
@click.option("--replay", is_flag=True, help="Play JOB's last run, or a journal file.")
def top(job: str | None, once: bool, readonly: bool, ascii_only: bool, replay: bool) -> None:
    """Open the dashboard.

    JOB is a job's name, a run from `nvres jobs`, or a collector's HOST:PORT.
    """
    if once or not _has_screen():
        _print_status(job)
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


@click.command()
@job_argument
@json_option
def status(job: str | None, as_json: bool) -> None:
    """Print one snapshot; for a job that has ended, its last."""
    _print_status(job, as_json)


def _print_status(job: str | None, as_json: bool = False) -> None:
    run = find_run(job)
    answer = run.answer(worst=None if as_json else MOST_RANKS)
    snapshot = answer.snapshot
    is_live = run.live is not None and snapshot.state not in ENDED_STATES
    if as_json:
        print_json(msgspec.structs.asdict(snapshot) | {"live": is_live})
    else:
        print_lines(snapshot_lines(snapshot, is_live, answer.ranks_left_out))


@click.command()
@job_argument
@json_option
@click.option(
    "--wait",
    type=positive_seconds,
    default=5,
    metavar="SECONDS",
    help="How long to wait for ranks that do not answer (5).",
)
def stacks(job: str | None, as_json: bool, wait: float) -> None:
    """Print every rank's stack, identical ones grouped."""
    live = pick_job(job)
    name, run = live.summary.job, live.summary.run
    if live.is_over:
        raise NvresError(f"{name} has ended; `nvres events {run} --details` has its tracebacks")
    deadline = time.monotonic() + wait
    with live.client() as client:
        groups = client.ask(GetStacks(run, refresh=True), Stacks).groups
        while any(group.text is None for group in groups) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            groups = client.ask(GetStacks(run), Stacks).groups
        findings = client.ask(GetSnapshot(run, worst=0), SnapshotAnswer).snapshot.findings
    hangs = [finding for finding in findings if finding.kind == "hang"]
    if not groups:
        raise NvresError(f"no rank of {name} is running yet; try again in a moment")
    if as_json:
        print_json({"schema": 1, "job": name, "run": run, "stacks": groups, "findings": hangs})
    else:
        lines = [line for hang in hangs for line in (*_hang_lines(hang), "")]
        print_lines([*lines, *(line for group in groups for line in _stack_lines(group))][:-1])


def _hang_lines(hang: Finding) -> list[str]:
    """The evidence is left out, since it has the stacks that follow."""
    lines = finding_lines(msgspec.structs.replace(hang, evidence=()))
    return [line.removeprefix("  ") for line in lines]


def _stack_lines(group: StackGroup) -> list[str]:
    ranks = name_ranks(group.ranks, most_runs=64)
    if group.text is None:
        return [f"{ranks}: no answer (stopped, unreachable, or holding the GIL)", ""]
    return [f"{ranks}:", *indented(fold_stack(group.text), 2), ""]
