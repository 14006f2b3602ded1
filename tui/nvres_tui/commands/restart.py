import sys
import time
import uuid
from typing import Literal

import click
from msgspec.structs import replace

from nvres.wire import limits
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.operator import FrameAnswer, GetFrame, RestartRequest, Verdict
from nvres.wire.text import clip, counted, name_ranks, plain
from nvres.wire.views import ENDED_STATES, Restart, Snapshot
from nvres_collector.journal import layout
from nvres_tui.client import Client, Refusal, Unreachable
from nvres_tui.commands import options
from nvres_tui.commands.output import print_lines, print_note
from nvres_tui.commands.runs import Run
from nvres_tui.commands.wording import restart_outcome
from nvres_tui.live_jobs import LiveJob, pick_job
from nvres_tui.sources.live import operator_name

_POLL_SECONDS = 0.1
_REVIVAL_SECONDS = 20.0
"""A collector that dies is started again, and finishes the restart."""


@click.command()
@options.job_argument
@click.option("-y", "--yes", is_flag=True, help="Do not ask to confirm.")
@click.option(
    "--when",
    type=click.Choice(["now", "checkpoint"]),
    default="now",
    help="At once (the default), or after the next checkpoint.",
)
@click.option(
    "--exclude-rank",
    "ranks",
    type=click.IntRange(0, limits.RANKS - 1),
    multiple=True,
    metavar="RANK",
    help="Go on without this rank. May be repeated.",
)
@click.option(
    "--exclude-host",
    "hosts",
    multiple=True,
    metavar="HOST",
    help="Go on without this host. May be repeated.",
)
@click.option("--reason", default="", help="Why, for the timeline.")
def restart(
    job: str | None,
    yes: bool,
    when: Literal["now", "checkpoint"],
    ranks: tuple[int, ...],
    hosts: tuple[str, ...],
    reason: str,
) -> None:
    """Restart a job, and wait for the outcome."""
    if job and layout.is_journal_name(job):
        raise UsageError(f"{job} is a journal; name a running job, as `nvres jobs` lists them")
    live = pick_job(job)
    request = RestartRequest(
        run=live.summary.run,
        id=uuid.uuid4().hex,
        asked_by=operator_name(),
        when=when,
        exclude_ranks=ranks,
        exclude_hosts=tuple(clip(host, limits.NAME_CHARS) for host in hosts),
        reason=clip(reason, limits.LINE_CHARS),
    )
    with Client(live.address) as client:
        if not yes:
            request = _confirmed(request, _look(client, live), live)
        verdict = client.ask(request, Verdict)
        if verdict.verdict == "refused":
            raise NvresError(f"{live.summary.job} was not restarted: {verdict.reason}")
        if verdict.verdict == "merged" or when == "checkpoint":
            print_note(f"{verdict.verdict}: {verdict.reason}")
        try:
            after, done = _wait(client, live, verdict.generation)
        except KeyboardInterrupt:
            print_note("no longer waiting, but the order stands; `nvres events --follow` shows it")
            raise
    size = counted(after.world_size, "rank")
    print_lines(
        [f"Restarted {after.job} {restart_outcome(done)}: generation {done.generation}, {size}."]
    )


def _confirmed(request: RestartRequest, now: Snapshot, live: LiveJob) -> RestartRequest:
    if now.cannot_restart or not live.may_restart:
        return request  # The collector refuses it, and says why.
    if not sys.stdin.isatty():
        raise UsageError("there is no terminal on which to confirm the restart; add --yes")
    left_out = [name_ranks(request.exclude_ranks)] if request.exclude_ranks else []
    left_out += [f"host {host}" for host in request.exclude_hosts]
    question = (
        f"Restart {now.job} (generation {now.generation}, {counted(now.world_size, 'rank')}) "
        f"{'now' if request.when == 'now' else 'after its next checkpoint'}"
        f"{', without ' if left_out else ''}{' and '.join(left_out)}?"
    )
    if not click.confirm(plain(question), err=True):
        raise NvresError("cancelled; the job was left alone")
    return replace(request, generation=now.generation)


def _look(client: Client, live: LiveJob) -> Snapshot:
    return client.ask(GetFrame(live.summary.run), FrameAnswer).frame.job


def _wait(client: Client, live: LiveJob, generation: int) -> tuple[Snapshot, Restart]:
    """Each phase of a restart has a deadline in the collector, so this needs none."""
    heard = time.monotonic()
    first: Snapshot | None = None
    while True:
        try:
            now = _look(client, live)
            heard = time.monotonic()
        except (Unreachable, Refusal) as error:
            recorded = Run(None, layout.path_of(live.summary.run))
            if recorded.has_ended():
                now = recorded.snapshot()
            elif time.monotonic() - heard < _REVIVAL_SECONDS:
                time.sleep(_POLL_SECONDS)
                continue
            else:
                raise NvresError(f"the restart was accepted, but then {error}") from None
        first = first or now  # It may be a shared picture from before the order.
        if done := outcome(now, generation, is_fresh=now.time > first.time):
            return now, done
        time.sleep(_POLL_SECONDS)


def outcome(now: Snapshot, generation: int, is_fresh: bool) -> Restart | None:
    """The finished restart, or None while it is still to come. Raises if it never will."""
    last = next((each for each in now.restarts[-1:] if each.generation >= generation), None)
    if last and last.state == "done" and not now.pending_restart:
        return last
    if now.state in ENDED_STATES:
        why = f": {now.outcome}" if now.outcome else ""
        raise NvresError(f"{now.job} {now.state} before it was restarted{why}")
    if is_fresh and not (last or now.pending_restart or now.state == "restarting"):
        raise NvresError(f"{now.job} went on without the restart; `nvres events` shows why")
    return None
