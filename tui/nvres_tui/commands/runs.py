"""Turns JOB into a run: from its collector while it lives, and from its journal afterwards."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.operator import GetSnapshot, SnapshotAnswer
from nvres.wire.views import Snapshot
from nvres_collector.journal import Journal, JournalError, RunRecord, layout, recorded_runs
from nvres_tui import client, live_jobs
from nvres_tui.live_jobs import LiveJob, NoJob
from nvres_tui.output import local_time, print_note


@dataclass
class RunReader:
    """Reads one run, which has a live collector, a journal in this home, or both."""

    live: LiveJob | None
    path: Path | None

    def journal(self) -> Journal:
        if self.path is None:
            where = self.live.address.host if self.live else "another host"
            raise NvresError(
                f"this job has no journal in {layout.folder()}; "
                f"run this on its collector's host ({where}) with the job's NVRES_HOME, "
                "or see in the collector's log why it could write none"
            )
        return Journal(self.path)

    def has_ended(self) -> bool:
        """Asks only the journal."""
        return live_jobs.has_ended(self.path)

    def snapshot(self) -> Snapshot:
        return self.answer().snapshot

    def answer(self, worst: int | None = None) -> SnapshotAnswer:
        """A live job's snapshot has only so many of its `worst` ranks."""
        if self.live:
            try:
                with self.live.client() as connection:
                    request = GetSnapshot(self.live.summary.run, worst)
                    return connection.ask(request, SnapshotAnswer)
            except (client.Unreachable, client.Refusal):
                if not self.has_ended():
                    raise
                self.live = None
        with self.journal() as journal:
            return SnapshotAnswer(journal.last_snapshot())


def is_csv_file(name: str) -> bool:
    """A job is often named after its script, so a file of that name alone means nothing."""
    is_path = name.startswith(("/", "./", "../")) and not layout.is_journal_name(name)
    return is_path or name.lower().endswith(".csv")


def find_run(job: str | None) -> RunReader:
    """A running job comes before any that has ended, and a later run before an earlier."""
    if job and layout.is_journal_name(job):
        return RunReader(None, Path(job))
    found = live_jobs.survey(job)
    name = None if live_jobs.as_address(job) else job
    is_running = any(not live.is_over for live in found.jobs)
    recorded = None if is_running else _latest(name, found)
    if recorded is None or (found.jobs and found.jobs[0].summary.started >= recorded[1].started):
        try:
            live = live_jobs.only(live_jobs.candidates(found, job))
        except NoJob:
            if not name:
                raise
            where = f" at {found.address} or in this home" if found.address else ""
            raise NoJob(
                f"no job or past run is called {name!r}{where}; `nvres jobs` lists them"
            ) from None
        path = layout.path_of(live.summary.run)
        return RunReader(live, path if path.exists() else None)
    path, record = recorded
    if found.problems and not _journal_will_do(found, job, record):
        raise NvresError(
            f"{found.problems[0]}; `nvres status {path}` reads the journal of {record.job}, "
            "and `nvres jobs` lists the others"
        )
    if not record.ended:
        print_note(
            f"{_why_silent(found, record)}; "
            f"this is from its journal, which stops at {local_time(record.updated)}"
        )
    elif name is None:
        print_note(f"no job is running; this is the last one, {record.job}")
    return RunReader(None, path)


def _why_silent(found: live_jobs.Survey, record: RunRecord) -> str:
    for address, error in list(found.silent.items()):  # A slow look-up may still add one.
        if _was_served_at(record, address) or (address.is_numeric and address.port == record.port):
            return f"the collector of {record.job} at {address} does not answer ({error})"
    address = Address(record.machine, record.port)
    return f"the collector of {record.job}, last at {address}, does not answer and may have died"


def _journal_will_do(found: live_jobs.Survey, job: str | None, record: RunRecord) -> bool:
    """Whether to show this journal although a collector, which might know more, gave no answer."""
    is_gone = all(isinstance(problem, client.Unreachable) for problem in found.problems)
    if live_jobs.as_address(job):
        return False
    return (is_gone or not found.address) if record.ended else (is_gone and job is not None)


def _latest(name: str | None, found: live_jobs.Survey) -> tuple[Path, RunRecord] | None:
    runs, unreadable = recorded_runs()
    matching = (
        (path, record)
        for path, record in runs.items()
        if name in (None, record.job, record.run)
        and (name or not found.address or _was_served_at(record, found.address))
    )
    latest = next(matching, None)
    # Only its name and its age can tell whether an unreadable file is the one that was meant.
    for path, error in unreadable.items():
        if name == path.stem:
            raise error
        if not (latest or found.jobs or found.problems or found.address):
            wanted = f"no readable journal is of {name!r}" if name else "no job is running"
            raise JournalError(f"{wanted}, and {error}")
        with suppress(OSError):
            if latest and path.stat().st_mtime > latest[0].stat().st_mtime:
                print_note(f"passing over a later journal: {error}")
    return latest


def _was_served_at(record: RunRecord, address: Address) -> bool:
    is_here = address.is_loopback and record.machine == socket.gethostname()
    same_host = is_here or record.machine.split(".")[0] == address.host.split(".")[0]
    return same_host and record.port == address.port
