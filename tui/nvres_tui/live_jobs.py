"""Finds the collectors and their jobs, and the one that JOB means."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.failover import StoreSpec
from nvres.wire.keys import load_keys
from nvres.wire.operator import Jobs, ListJobs
from nvres.wire.views import ENDED_STATES, JobSummary
from nvres_collector.journal import Journal
from nvres_tui.client import ANSWER_SECONDS, Absent, Client

_SURVEY_SECONDS = 5.0
_CONNECT_SECONDS = 1.5
"""Short, because a host that only a connection file names may have been switched off long ago."""


class NoJob(NvresError):
    pass


@dataclass(frozen=True)
class LiveJob:
    """A job that a collector knows. It may have ended a moment ago."""

    address: Address
    summary: JobSummary
    may_restart: bool
    store: StoreSpec | None = None

    def client(self) -> Client:
        return Client(self.address, store=self.store)

    @property
    def is_over(self) -> bool:
        return self.summary.state in ENDED_STATES


@dataclass
class Survey:
    jobs: list[LiveJob] = field(default_factory=list)
    """The newest first."""
    problems: list[NvresError] = field(default_factory=list)
    """Why collectors that should be there gave no answer."""
    silent: dict[Address, NvresError] = field(default_factory=dict)
    """Why each collector gave no answer, also those that may have gone long ago."""
    address: Address | None = None
    """The one collector that the user named."""


def as_address(job: str | None) -> Address | None:
    try:
        return Address.parse(job) if job else None
    except UsageError:
        return None


def survey(job: str | None = None) -> Survey:
    """Finds the jobs that JOB may mean. JOB is a name, a run, an address, or None for all."""
    address = as_address(job)
    name = None if address else job
    address = address or discovery.chosen()
    if address is None:
        discovery.prune()
    addresses = {address} if address else {file.address for file in discovery.announced()}
    found = Survey(address=address)
    if addresses:
        _ask_all(addresses, found)
    if address and found.problems and (moved := discovery.moved_from(address)):
        found.problems.clear()
        _ask_all({moved}, found)
    by_run = {live.summary.run: live for live in found.jobs}
    found.jobs = [
        live for live in by_run.values() if name in (None, live.summary.job, live.summary.run)
    ]
    found.jobs.sort(key=lambda live: -live.summary.started)
    return found


def _ask_all(addresses: set[Address], found: Survey) -> None:
    keys = load_keys()
    named = found.address is not None
    patience = (ANSWER_SECONDS, _SURVEY_SECONDS) if named else (_SURVEY_SECONDS, _CONNECT_SECONDS)

    def ask(address: Address) -> None:
        try:
            with Client(address, keys) as client:
                answer = client.ask(ListJobs(), Jobs, *patience)
            found.jobs.extend(
                [LiveJob(address, job, answer.may_restart, answer.store) for job in answer.jobs]
            )
        except NvresError as error:
            found.silent[address] = error
            if named or not isinstance(error, Absent):
                found.problems.append(error)
            else:
                discovery.prune(silent=address)

    calls = [BackgroundCall(partial(ask, each), "survey") for each in addresses]
    deadline = time.monotonic() + patience[0] + 1  # A name look-up has no timeout of its own.
    for call in calls:
        if call.wait(None if named else deadline - time.monotonic()):
            call.result()


def candidates(found: Survey, job: str | None) -> list[LiveJob]:
    """Returns the running jobs, or else the last that ended. Raises if there is none at all."""
    if found.jobs:
        return [live for live in found.jobs if not live.is_over] or found.jobs[:1]
    name = None if as_address(job) else job
    if name and ":" in name:
        Address.parse(name)
    if found.problems:
        raise found.problems[0]
    where = f" at {found.address}" if found.address else ""
    if name:
        raise NoJob(f"no job called {name!r} is running{where}; `nvres jobs` lists the jobs")
    if found.address:
        raise NoJob(f"no job is running{where}; start one with NVRES_COLLECTOR={found.address}")
    raise NoJob(
        "no job is running; start one with `nvres-run` or try `nvres demo`, "
        "or name its collector as HOST:PORT if it runs under another home"
    )


def only(jobs: Sequence[LiveJob]) -> LiveJob:
    if len(jobs) == 1:
        return jobs[0]
    names = [live.summary.job for live in jobs]
    if len(set(names)) < len(names):
        names = [live.summary.run for live in jobs]
    listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    raise UsageError(f"{len(jobs)} jobs are running; name one of them: {listed}")


def pick_job(job: str | None = None) -> LiveJob:
    """The one job that JOB means."""
    return only(candidates(survey(job), job))


def has_ended(path: Path | None) -> bool:
    """Whether a run's journal says so, which explains why its collector no longer answers."""
    if path is not None:
        with suppress(NvresError), Journal(path) as journal:
            return journal.record().ended
    return False
