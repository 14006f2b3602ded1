"""`nvres restart`: orders a restart, and follows it to its outcome."""

import sys
import time
import uuid
from typing import Literal

import click
from msgspec.structs import asdict, replace

from nvres.wire import limits
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.operator import (
    FrameAnswer,
    GetFrame,
    GetSnapshot,
    RestartRequest,
    SnapshotAnswer,
    Verdict,
)
from nvres.wire.text import clip, counted, name_ranks, plain
from nvres.wire.views import ENDED_STATES, Restart, Snapshot
from nvres_collector.journal import layout
from nvres_tui.client import Client, Refusal, Unreachable
from nvres_tui.commands import job_argument, json_option, rank_list
from nvres_tui.commands.runs import RunReader
from nvres_tui.live_jobs import LiveJob, pick_job
from nvres_tui.output import (
    cost_in_steps,
    print_json,
    print_lines,
    print_note,
    restart_outcome,
    why_restart_is_futile,
)
from nvres_tui.sources.live import operator_name

_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 20.0
"""A collector that dies is started again, and finishes the restart."""
_RESUME_SECONDS = 60.0
_QUIET_SECONDS = 3.0
_MOST_EXCLUDED = 4096
"""As many as a `RestartRequest` holds."""


@click.command()
@job_argument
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
    type=rank_list(_MOST_EXCLUDED),
    multiple=True,
    metavar="RANKS",
    help="Go on without these ranks, such as 5 or 0-3,7. May be repeated.",
)
@click.option(
    "--exclude-host",
    "hosts",
    multiple=True,
    metavar="HOST",
    help="Go on without this host. May be repeated.",
)
@click.option("--reason", default="", help="Why, for the timeline.")
@json_option
def restart(
    job: str | None,
    yes: bool,
    when: Literal["now", "checkpoint"],
    ranks: tuple[tuple[int, ...], ...],
    hosts: tuple[str, ...],
    reason: str,
    as_json: bool,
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
        exclude_ranks=tuple(rank for some in ranks for rank in some),
        exclude_hosts=tuple(clip(host, limits.NAME_CHARS) for host in hosts),
        reason=clip(reason, limits.LINE_CHARS),
    )
    with live.client() as client:
        if not yes:
            request = _confirmed(request, _current_snapshot(client, live), live)
        verdict = client.ask(request, Verdict)
        if verdict.verdict == "refused":
            raise NvresError(f"{live.summary.job} was not restarted: {verdict.reason}")
        if verdict.verdict == "merged" or when == "checkpoint":
            print_note(f"{verdict.verdict}: {verdict.reason}")
        try:
            follower = _RestartFollower(client, live)
            after = follower.until_resumed(follower.until_restarted(verdict.generation))
            done = follower.restart_to_show(after, verdict.generation)
        except KeyboardInterrupt:
            print_note("no longer waiting, but the order stands; `nvres events --follow` shows it")
            raise
    if as_json:
        job_facts = {"job": after.job, "run": after.run, "world_size": after.world_size}
        print_json({"schema": 1, **job_facts, **asdict(done)})
        return
    size = counted(after.world_size, "rank")
    print_lines(
        [
            f"Restarted {after.job} {restart_outcome(done)}: generation {done.generation}, {size}.",
            cost_in_steps(done, is_numbered=after.steps_lost is not None),
        ]
    )
    if after.steps_lost_is_pending:
        print_note("no longer waiting; `nvres events --follow` will show what was lost")


def _confirmed(request: RestartRequest, now: Snapshot, live: LiveJob) -> RestartRequest:
    if now.cannot_restart or not live.may_restart:
        return request  # The collector refuses it, and says why.
    if not sys.stdin.isatty():
        raise UsageError("there is no terminal on which to confirm the restart; add --yes")
    if warning := why_restart_is_futile(now):
        print_note(warning)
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


def _current_snapshot(client: Client, live: LiveJob) -> Snapshot:
    return client.ask(GetFrame(live.summary.run), FrameAnswer).frame.job


class _RestartFollower:
    """Follows an order that was accepted, also through the collector's death or the job's end."""

    def __init__(self, client: Client, live: LiveJob) -> None:
        self._client, self._live = client, live

    def until_restarted(self, generation: int) -> Snapshot:
        """Each phase of a restart has a deadline in the collector, so this needs none."""
        now = first = self._snapshot()  # It may be cached from before the order.
        while not finished_restart(now, generation, is_fresh=now.time > first.time):
            time.sleep(_POLL_SECONDS)
            now = self._snapshot()
        return now

    def until_resumed(self, now: Snapshot) -> Snapshot:
        """A script may take any time to load its state, so this wait is bounded."""
        began, has_told = time.monotonic(), False
        while now.steps_lost_is_pending and (waited := time.monotonic() - began) < _RESUME_SECONDS:
            if waited > _QUIET_SECONDS and not has_told:
                has_told = True
                print_note("restarted; waiting to hear which step the job goes on from")
            time.sleep(_POLL_SECONDS)
            now = self._snapshot()
        never_trained = now.steps_lost is not None and now.restarts[-1].resumed_step is None
        if now.state == "failed" and never_trained:
            raise NvresError(f"{now.job} failed before it trained again: {now.outcome}")
        return now

    def restart_to_show(self, now: Snapshot, generation: int) -> Restart:
        """Where a fault has followed the order, a later restart must not hide an earlier loss."""
        if now.restarts[0].generation > generation:
            now = self._snapshot(whole=True)
        since = [each for each in now.restarts if each.generation >= generation]
        return next((each for each in since if each.resumed_step is not None), since[-1])

    def _snapshot(self, *, whole: bool = False) -> Snapshot:
        began, run = time.monotonic(), self._live.summary.run
        while True:
            try:
                if whole:
                    return self._client.ask(GetSnapshot(run, worst=0), SnapshotAnswer).snapshot
                return _current_snapshot(self._client, self._live)
            except (Unreachable, Refusal) as error:
                if (recorded := RunReader(None, layout.path_of(run))).has_ended():
                    return recorded.snapshot()
                if time.monotonic() - began >= _RECONNECT_SECONDS:
                    raise NvresError(f"the restart was accepted, but then {error}") from None
                time.sleep(_POLL_SECONDS)


def finished_restart(now: Snapshot, generation: int, is_fresh: bool) -> Restart | None:
    """Returns None while the restart is still to come, and raises if it never will."""
    last = next((each for each in now.restarts[-1:] if each.generation >= generation), None)
    if last and last.state == "done" and not now.pending_restart:
        return last
    if now.state in ENDED_STATES:
        why = f": {now.outcome}" if now.outcome else ""
        raise NvresError(f"{now.job} {now.state} before it was restarted{why}")
    if is_fresh and not (last or now.pending_restart or now.state == "restarting"):
        raise NvresError(f"{now.job} went on without the restart; `nvres events` shows why")
    return None
