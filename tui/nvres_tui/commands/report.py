"""`nvres report`: where a run's time went, or the scores of a CSV file of timings."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nvres.wire.errors import UsageError
from nvres.wire.text import counted
from nvres_collector.analysis.ledger import is_slowdown
from nvres_collector.journal import Journal
from nvres_collector.journal.reader import journal_paths
from nvres_collector.journal.report import HostRecord, RunFinding, RunReport, TimeSpent, report_on
from nvres_tui.commands import json_option
from nvres_tui.commands.runs import find_run, is_csv_file
from nvres_tui.live_jobs import NoJob
from nvres_tui.output import (
    TIME_PARTS,
    duration,
    fault_counts,
    finding_lines,
    findings_section,
    local_time,
    percent,
    print_json,
    print_lines,
    print_note,
    restart_lines,
    table,
    title,
)

if TYPE_CHECKING:
    from nvres_collector.analysis.scorer import Scores

_MOST_RESTARTS = 20
_MOST_ROWS = 16
_STALLED_SECONDS = 120


@click.command()
@click.argument("job", required=False, metavar="[JOB|FILE.csv]")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print the run's timings as CSV.")
def report(job: str | None, as_json: bool, as_csv: bool) -> None:
    """Say where a run's time went, or score a CSV of timings."""
    if as_json and as_csv:
        raise UsageError("--json and --csv are two different outputs; choose one")
    if job and is_csv_file(job):
        if as_csv:
            raise UsageError(f"--csv exports a run, and {job} is a file; leave --csv out")
        _print_file_report(job, as_json)
        return
    try:
        run = find_run(job)
    except NoJob as error:
        if job and os.path.isfile(job):  # noqa: PTH113 (Path.is_file raises on a very long name)
            raise NoJob(f"{error}, and `nvres report ./{job}` scores that file") from None
        raise
    with run.journal() as journal:
        record = journal.record()
        is_recording = run.live and not record.ended
        # This uses the collector's clock, since this host's may differ or have been set.
        if is_recording and run.answer(worst=0).snapshot.time - record.updated > _STALLED_SECONDS:
            stop = local_time(record.updated)
            print_note(f"the journal stops at {stop}; see why in the collector's log")
        if as_csv:
            _print_timings(journal)
            return
        others = [path for path in journal_paths() if path.stem != record.run]
        found = report_on(journal, others, is_live=run.live is not None)
    if as_json:
        print_json(found)
    else:
        print_lines(_report_lines(found))


def _print_timings(journal: Journal) -> None:
    from nvres_collector.timings_csv import rows_of, write_timings

    if journal.timings_are_thinned():
        print_note("older timings were thinned to fit NVRES_JOURNAL_MB; steps are missing")
    write_timings(rows_of(journal.batches()), sys.stdout)
    sys.stdout.flush()


def _report_lines(found: RunReport) -> list[str]:
    facts = (
        counted(found.world_size, "rank"),
        found.step is not None and f"step {found.step}",
        counted(found.restart_count, "restart"),
    )
    lines = [
        title(found.job, found.state, found.simulated, found.live),
        f"Run {found.run}, {duration(found.time_spent.total)} from {local_time(found.started)}",
        ", ".join(str(fact) for fact in facts if fact),
        *(found.outcome or "").splitlines(),
        "",
        *_time_lines(found.time_spent, found.repeated_steps),
        "",
    ]
    findings = [
        line
        for finding in found.findings[:_MOST_ROWS]
        for line in finding_lines(finding, _when(finding))
    ]
    if more := found.findings[_MOST_ROWS:]:
        findings.append(f"  --json has {len(more)} more.")
    if sum(map(is_slowdown, found.findings)) > 1:
        findings.append("  Where slowdowns overlap, only the costliest counts in the times above.")
    lines += findings_section(findings, found.scored, found.notes)
    if found.restarts:
        lines += ["", *restart_lines(found.restarts[-_MOST_RESTARTS:], found.restart_count)]
    if found.hosts:
        header = ("HOST", "FAULTS", "FAULTS IN OTHER RUNS", "SLOW FOR", "HEALTH")
        rows = [_host_row(host) for host in found.hosts[:_MOST_ROWS]]
        lines += ["", "Hosts", *(f"  {line}" for line in table(header, rows))]
    return lines


def _when(finding: RunFinding) -> str:
    if finding.kind == "preflight":
        return "before training"
    return f"held for {duration(finding.seconds)}"


def _time_lines(spent: TimeSpent, repeated_steps: int | None) -> list[str]:
    lines = ["Where the time went"]
    for name, words in TIME_PARTS.items():
        if (seconds := getattr(spent, name)) is None:
            lines.append(f"  {words:22}unknown: pass number= to nvres.step(), or use nvres.Resume")
            continue
        line = f"  {words:22}{duration(seconds):>12}  {seconds / (spent.total or 1):6.1%}"
        if name == "repeated_steps" and repeated_steps:
            line += f"  ({counted(repeated_steps, 'step')})"
        lines.append(line)
    return lines


def _host_row(host: HostRecord) -> tuple[object, ...]:
    return (
        host.host,
        fault_counts(host.faults),
        host.faults_in_other_runs or None,
        duration(host.slow_seconds) if host.slow_seconds else None,
        "failed a check" if host.failed_health_check else None,
    )


def _print_file_report(name: str, as_json: bool) -> None:
    from nvres_collector.analysis.scorer import score_recording
    from nvres_collector.timings_csv import read_timings

    scores = score_recording(read_timings(Path(name), on_note=print_note))
    if as_json:
        print_json(_file_fields(name, scores))
    else:
        print_lines(_file_lines(name, scores))


def _file_fields(name: str, scores: "Scores") -> dict[str, object]:
    """This format is public, so fields may be added but never changed."""
    return {
        "schema": 1,
        "file": name,
        "ranks": [
            {
                "rank": rank,
                "score": each.score,
                "group": each.group,
                "slowest_section": each.slowest_section,
                "wait_share": each.wait_share,
                "why": each.why_unscored,
            }
            for rank, each in sorted(scores.ranks.items())
        ],
        "findings": scores.findings,
        "restarts": [],
        "step_seconds": scores.step_seconds,
        "bad_samples": scores.bad_samples,
        "notes": scores.notes,
    }


def _file_lines(name: str, scores: "Scores") -> list[str]:
    ranks = scores.ranks.items()
    facts = (
        counted(len(ranks), "rank"),
        scores.step_seconds and f"{duration(scores.step_seconds)} a step",
        scores.bad_samples and f"{counted(scores.bad_samples, 'bad sample')} left out",
    )
    lines = [f"{name}: {', '.join(str(fact) for fact in facts if fact)}", ""]
    scored = sorted((each.score, rank) for rank, each in ranks if each.score is not None)
    found = [line for finding in scores.findings for line in finding_lines(finding)]
    lines += findings_section(found, len(scored), scores.notes)
    rows = [
        (rank, each.group, f"{score:.2f}", each.slowest_section, percent(each.wait_share))
        for score, rank in scored[:_MOST_ROWS]
        for each in [scores.ranks[rank]]
    ]
    if rows:
        lines += ["", *table(("RANK", "GROUP", "SCORE", "SLOWEST", "WAIT"), rows)]
    if len(scored) > len(rows):
        lines.append(f"These are the lowest of {len(scored)} scores; --json has all.")
    return lines
