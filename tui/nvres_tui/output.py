"""What the commands print: JSON, and snapshots, findings and restarts as plain text.

Everything that is printed passes through here, so that text from a job cannot control the terminal.
Findings and restarts carry their own text, so a new kind of either needs no change here.
"""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec

from nvres.wire import fault_cost, text
from nvres.wire.text import counted, finding_details, fold_stack, name_ranks, what_was_lost
from nvres.wire.views import ENDED_STATES, FaultCostView, Finding, RankView, Restart, Snapshot

UNKNOWN = "-"

MOST_RANKS = 32
_MOST_RESTARTS = 5
_STACK_LINES = 8
_RANK_COLUMNS = "RANK HOST PID STATE STEP SCORE SLOWEST WAIT GPU NOTE"

TIME_PARTS = {
    "training": "training",
    "startup": "before the first step",
    "stragglers": "stragglers",
    "other_slowdowns": "other slowdowns",
    "stalls": "stalls",
    "hangs": "hangs",
    "restarts": "restarts",
    "repeated_steps": "repeated steps",
}
"""The words for the fields of a report's `time_spent`."""
HOW_RESTARTED = {
    "in_process": "in the same processes",
    "replaced": "with processes replaced",
    "all_processes": "with all processes started anew",
}


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(text.plain(line).rstrip() for line in lines))


def print_note(note: str) -> None:
    """Writes to standard error, so that notes never mix with data."""
    click.echo(f"nvres: {text.plain(note)}", err=True)


def print_json(value: object) -> None:
    """Prints one line. msgspec makes NaN null, and `json` escapes control characters."""
    click.echo(json.dumps(msgspec.json.decode(msgspec.json.encode(value))))


def indented(block: str, spaces: int = 4) -> list[str]:
    return [" " * spaces + line for line in text.plain_lines(block).rstrip().split("\n")]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """A column with nothing known in it is left out."""
    shown = [n for n in range(len(header)) if any(row[n] is not None for row in rows)]
    cells = [[UNKNOWN if row[n] is None else str(row[n]) for n in shown] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in cells]


def duration(seconds: float | None) -> str:
    return text.duration(seconds) if seconds is not None and math.isfinite(seconds) else UNKNOWN


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def fault_counts(by_cause: Mapping[str, int]) -> str | None:
    return ", ".join(f"{count} {cause}" for cause, count in by_cause.items()) or None


def local_time(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return UNKNOWN


def snapshot_lines(snapshot: Snapshot, is_live: bool, ranks_left_out: int = 0) -> list[str]:
    lines = _snapshot_header(snapshot, is_live)
    found = [line for finding in snapshot.findings for line in finding_lines(finding)]
    lines += ["", *findings_section(found, snapshot.scored, snapshot.notes)]
    if snapshot.ranks:
        from nvres_collector.views.selection import worst_first  # It loads NumPy.

        rows = [_rank_row(view) for view in worst_first(snapshot.ranks)[:MOST_RANKS]]
        lines += ["", *table(_RANK_COLUMNS.split(), rows)]
    if (count := len(snapshot.ranks) + ranks_left_out) > MOST_RANKS:
        lines.append(f"These are the worst of {count} ranks; `nvres status --json` has all.")
    if snapshot.restarts:
        lines += ["", *restart_lines(snapshot.restarts[-_MOST_RESTARTS:], snapshot.restart_count)]
    return lines


def title(job: str, state: str, simulated: bool, is_live: bool) -> str:
    if not is_live and state not in ENDED_STATES:
        state = f"{state} when last recorded"
    return f"{job}{' (simulated)' if simulated else ''}: {state}"


def findings_section(found: list[str], scored: int, notes: Sequence[str]) -> list[str]:
    """Says how many ranks were scored, since a lack of findings means nothing if none was."""
    nothing = (
        f"No findings, with {counted(scored, 'rank')} scored." if scored else "No rank has a score."
    )
    return ["Findings" if found else nothing, *found, *(f"Note: {note}" for note in notes)]


def finding_lines(finding: Finding, when: str = "") -> list[str]:
    remark = ", ".join(filter(None, (text.step_cost(finding), when)))
    lines = [f"  {finding.kind}: {finding.summary}{f' ({remark})' if remark else ''}"]
    for detail in finding_details(finding):
        folded = indented(fold_stack(detail))
        lines += folded if len(folded) <= _STACK_LINES else ["      ...", *folded[-_STACK_LINES:]]
    return [*lines, f"    Next: {text.next_step(finding)}"]


def restart_lines(restarts: Sequence[Restart], total: int) -> list[str]:
    heading = f"Last {len(restarts)} of {total} restarts" if total > len(restarts) else "Restarts"
    lines = [heading]
    for each in restarts:
        lines.append(f"  {local_time(each.time)}  {restart_line(each)}")
        if each.finding and each.finding.summary not in each.detail:
            lines.append(f"    {each.finding.summary}")
        if each.resumed_step is not None:
            lines.append(f"    {what_was_lost(each)}")
    return lines


def restart_outcome(restart: Restart) -> str:
    if restart.state == "done":
        return (
            f"{HOW_RESTARTED[restart.how]}, {duration(restart.seconds)} {measured_until(restart)}"
        )
    return "failed" if restart.state == "failed" else "not finished"


def restart_cause(restart: Restart) -> str:
    if restart.asked_by:
        return f"asked by {restart.asked_by}"
    return f"{restart.cause} on {name_ranks(restart.ranks)}" if restart.ranks else restart.cause


def restart_line(restart: Restart) -> str:
    cause, detail = restart_cause(restart), f": {restart.detail}" if restart.detail else ""
    return f"generation {restart.generation} ({restart_outcome(restart)}), {cause}{detail}"


def _snapshot_header(snapshot: Snapshot, is_live: bool) -> list[str]:
    is_over = snapshot.state in ENDED_STATES
    alive = f"{snapshot.alive} of {snapshot.world_size} ranks alive"
    bound = "at most " if snapshot.goodput_is_upper_bound else ""
    facts = (
        counted(snapshot.world_size, "rank") if is_over else alive,
        snapshot.spares and counted(snapshot.spares, "spare"),
        f"generation {snapshot.generation}",
        snapshot.step is not None and f"step {snapshot.step}",
        snapshot.step_seconds is not None and f"{duration(snapshot.step_seconds)} a step",
        snapshot.loss is not None and f"loss {snapshot.loss:.4g}",
        snapshot.goodput is not None and f"goodput {bound}{percent(snapshot.goodput)}",
    )
    lines = [
        title(snapshot.job, snapshot.state, snapshot.simulated, is_live),
        f"Run {snapshot.run}, {duration(snapshot.time - snapshot.started)} "
        f"up to {local_time(snapshot.time)}",
        ", ".join(str(fact) for fact in facts if fact),
    ]
    if snapshot.fault_cost:
        lines.append(fault_cost_line(snapshot.fault_cost))
    if pending := snapshot.pending_restart:
        lines.append(f"A restart by {pending.asked_by} waits for the next checkpoint.")
    return lines + (snapshot.outcome or "").splitlines()


def fault_cost_line(cost: FaultCostView) -> str:
    figures = fault_cost.in_words(cost.rank, cost.all_ranks, cost.host).capitalize()
    return f"{figures}: {cost.why.rstrip('.')}." if cost.why else f"{figures}."


def _rank_row(view: RankView) -> tuple[object, ...]:
    failed = [
        f"{each.check} failed: {each.detail}" for each in view.health if each.status == "fail"
    ]
    lost = view.why if view.state in ("lost", "excluded") else None
    return (
        f"({view.initial_rank})" if view.rank is None else view.rank,
        view.host,
        view.pid,
        view.state,
        view.step,
        None if view.score is None else f"{view.score:.2f}",
        view.slowest_section,
        percent(view.wait_share),
        view.gpu and (view.gpu.name or view.gpu.uuid),
        "; ".join(filter(None, (view.finding, lost, *failed))) or None,
    )


def measured_until(restart: Restart) -> str:
    """Says where `restart.seconds` ends, which moves once every rank has finished a step."""
    if restart.phases.first_step is not None:
        return "until the first step"
    if restart.how == "all_processes":
        return "until the processes started"
    return "until the ranks ran again"


def cost_in_steps(restart: Restart, is_numbered: bool) -> str:
    """Tells the operator what was lost. `is_numbered` says that the job numbers its steps."""
    if restart.steps_lost is not None or restart.resumed_step is not None:
        return f"It {what_was_lost(restart).rstrip('.')}."
    if is_numbered:
        return "It has not said where it goes on from, and may have lost steps."
    return "Lost steps are unknown: pass number= to nvres.step(), or use nvres.Resume."


def why_restart_is_futile(snapshot: Snapshot) -> str | None:
    """A warning for an operator who is about to restart a job that will hang again."""
    for finding in snapshot.findings:
        if finding.kind == "hang" and finding.restart_helps is False:
            return f"The job will probably hang again after a restart. {finding.advice}"
    return None
