"""`nvres explain`: one page for a ticket, about a run or a folder of flight-recorder dumps."""

import os
from contextlib import suppress
from pathlib import Path

import click
from msgspec.structs import replace

from nvres.wire.errors import NvresError, UsageError
from nvres.wire.views import ENDED_STATES, Finding, Snapshot
from nvres_collector.journal.report import RunReport, report_on
from nvres_tui import ticket
from nvres_tui.commands import json_option
from nvres_tui.commands.runs import RunReader, find_run
from nvres_tui.live_jobs import NoJob
from nvres_tui.output import print_json, print_lines, print_note
from nvres_tui.ticket import ExplainedFinding

_COPIED = "schema job run state world_size step outcome restarts last_lines notes"


@click.command()
@click.argument("job", required=False, metavar="[JOB|FOLDER]")
@json_option
def explain(job: str | None, as_json: bool) -> None:
    """Write a page of Markdown for a ticket.

    It says what happened, the culprit, the evidence and the next step. FOLDER holds the
    flight-recorder dumps of any torch job.
    """
    found = _run_or_folder(job)
    if isinstance(found, Path):
        _explain_folder(found, as_json)
    else:
        _explain_run(found, as_json)


def _run_or_folder(name: str | None) -> RunReader | Path:
    """A job is often named like a folder beside it, so a bare name is first taken for a job's."""
    is_path = name is not None and ("/" in name or name in (".", ".."))
    # Path.is_dir raises on a very long name.
    folder = Path(name) if name and os.path.isdir(name) else None  # noqa: PTH112
    if folder and is_path:
        return folder
    try:
        return find_run(name)
    except NvresError as error:
        if folder:
            return folder
        if is_path and isinstance(error, NoJob):
            raise UsageError(
                f"{name} is not a folder; name the folder that holds all ranks' dumps, or a job"
            ) from None
        raise


def _explain_folder(folder: Path, as_json: bool) -> None:
    from nvres_collector.dumps import explain_folder

    dumps = explain_folder(folder)
    findings = [_explained(replace(dumps.finding, id="hang-1"))] if dumps.finding else []
    if as_json:
        ranks = {"ranks": dumps.ranks, "missing_ranks": dumps.missing}
        print_json(
            {
                "schema": 1,
                "folder": str(folder),
                **ranks,
                "findings": findings,
                "notes": dumps.notes,
            }
        )
    else:
        print_lines(ticket.folder_page(str(folder), dumps.ranks, findings, dumps.notes))


def _explain_run(run: RunReader, as_json: bool) -> None:
    snapshot = run.snapshot()
    is_live = run.live is not None and snapshot.state not in ENDED_STATES
    report, traceback = _recorded(run, is_live)
    if report and not is_live:
        snapshot = replace(snapshot, scored=report.scored, notes=report.notes)
    findings = _findings(snapshot, report)
    if not as_json:
        print_lines(ticket.run_page(snapshot, is_live, findings, traceback))
        return
    fields = {name: getattr(snapshot, name) for name in _COPIED.split()}
    stacks = {"traceback": traceback or None, "stacks": snapshot.stacks}
    print_json(fields | {"live": is_live, "findings": findings} | stacks)


def _recorded(run: RunReader, is_live: bool) -> tuple[RunReport | None, str]:
    """The report, and the traceback that ended the run.

    While the collector answers, a journal that can't be read is no reason to fail.
    """
    with suppress(*([NvresError] if run.live else [])), run.journal() as journal:
        outcome = journal.decisions().outcome
        return report_on(journal, (), is_live), outcome.traceback if outcome else ""
    print_note("the run's journal cannot be read here, so findings that are over are left out")
    return None, ""


def _findings(snapshot: Snapshot, report: RunReport | None) -> list[ExplainedFinding]:
    """Those that hold come first, and then those that are over, the latest first and once each."""
    hosts = {view.rank: view.host for view in snapshot.ranks}
    if snapshot.generation == 0:  # A rank that died has no number now, and had its first one.
        hosts |= {view.initial_rank: view.host for view in snapshot.ranks if view.state == "lost"}
    recorded = report.findings if report else ()
    # A restart may have given a culprit's number to another host.
    hosts_then = {each.id: each.hosts for each in recorded}
    found = []
    for each in snapshot.findings:
        hosts_now = tuple(sorted({hosts[rank] for rank in each.ranks if rank in hosts}))
        found.append(_explained(each, (each.id and hosts_then.get(each.id)) or hosts_now))
    earlier = [(each, each.hosts) for each in reversed(recorded)]
    caused = [(each.finding, each.hosts) for each in reversed(snapshot.restarts) if each.finding]
    ids, seen = {each.id for each in found if each.id}, set(map(_subject, found))
    for finding, its_hosts in (*earlier, *caused):
        if finding.id not in ids and _subject(finding) not in seen:
            seen.add(_subject(finding))
            # A slowdown without an id comes from scoring all of a short run again.
            holds = finding.id is None and finding.kind not in ("hang", "death")
            found.append(_explained(finding, its_hosts, holds))
    return found


def _subject(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.reason, finding.ranks, finding.location


def _explained(
    finding: Finding, hosts: tuple[str, ...] = (), holds: bool = True
) -> ExplainedFinding:
    fields = {name: getattr(finding, name) for name in Finding.__struct_fields__}
    return ExplainedFinding(**fields, hosts=hosts, holds=holds)
