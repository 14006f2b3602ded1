"""`nvres metrics`: serves Prometheus from one address, wherever the jobs' collectors are."""

import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import click

from nvres.wire.address import Address
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.keys import load_keys
from nvres.wire.operator import GetSnapshot, SnapshotAnswer
from nvres.wire.views import ENDED_STATES
from nvres_collector.journal import layout
from nvres_tui import live_jobs
from nvres_tui.client import Refusal, Unreachable
from nvres_tui.commands.runs import RunReader
from nvres_tui.live_jobs import LiveJob
from nvres_tui.output import print_note

if TYPE_CHECKING:
    from nvres_collector.metrics import Metrics

_POLL_SECONDS = 1.0
_SURVEY_SECONDS = 5.0
_CONNECT_SECONDS = 2.0
_LOST_SECONDS = 600.0
_RANKS_PER_SECOND = 2_000
"""A snapshot costs the collector time for each rank."""


@click.command()
@click.argument("job", required=False)
@click.option("--bind", required=True, metavar="HOST:PORT", help="Serve here, with no key.")
def metrics(job: str | None, bind: str) -> None:
    """Serve Prometheus metrics of JOB, or of all running jobs."""
    from nvres_collector.metrics import Metrics

    load_keys()  # A bad key is reported now, and not at the first job.
    with closing(Metrics(Address.parse(bind, "--bind"), flag="--bind")) as server:
        click.echo(f"Metrics are at http://{server.address}/metrics")
        followed: dict[str, _FollowedJob] = {}
        survey_at, has_told = 0.0, False
        while True:
            if time.monotonic() >= survey_at:
                found, survey_at = live_jobs.survey(job), time.monotonic() + _SURVEY_SECONDS
                for live in found.jobs:
                    followed.setdefault(live.summary.run, _FollowedJob(live))
                if not (followed or has_told):
                    has_told = True
                    _say_why_none(found, job)
            followed = {run: each for run, each in followed.items() if each.publish_to(server)}
            time.sleep(_POLL_SECONDS)


def _say_why_none(found: live_jobs.Survey, job: str | None) -> None:
    try:
        live_jobs.candidates(found, job)
    except UsageError:
        raise
    except NvresError as error:
        print_note(f"waiting for a job, since {error}")


class _FollowedJob:
    def __init__(self, live: LiveJob) -> None:
        self._run, self._client = live.summary.run, live.client()
        self._due_at = self._heard_at = time.monotonic()

    def publish_to(self, server: "Metrics") -> bool:
        """False once there is nothing more to come."""
        if (now := time.monotonic()) < self._due_at:
            return True
        snapshot, recorded = None, RunReader(None, layout.path_of(self._run))
        with suppress(NvresError):
            try:
                request, patience = GetSnapshot(self._run), _CONNECT_SECONDS
                snapshot = self._client.ask(
                    request, SnapshotAnswer, connect_timeout=patience
                ).snapshot
            except (Unreachable, Refusal):
                snapshot = recorded.snapshot() if recorded.has_ended() else None
        if snapshot:
            server.publish(snapshot)
            self._heard_at, self._due_at = now, now + snapshot.world_size / _RANKS_PER_SECOND
        if (snapshot and snapshot.state in ENDED_STATES) or now - self._heard_at > _LOST_SECONDS:
            self._client.close()
            return False
        return True
