"""The words of each alert, and the JSON that a web hook gets."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any

from msgspec.structs import replace

from nvres.wire.nodes import Outcome
from nvres.wire.text import (
    clip,
    counted,
    duration,
    listing,
    name_ranks,
    next_step,
    plain,
    step_cost,
    what_was_lost,
)
from nvres.wire.views import BLAMELESS_CAUSES, PREFLIGHT_FAILURES, Event, Finding, Restart
from nvres_collector.control.alert_log import Alert, AlertEvent, ToldFinding
from nvres_collector.control.job import Job
from nvres_collector.control.restarts import in_words
from nvres_collector.control.state import JobState

_MARKUP = re.compile(
    r"[<>@*~]"  # Mentions, HTML, and emphasis.
    r"|(?<![^\W_])_|_(?![^\W_])"  # Emphasis too, except inside a word such as all_reduce.
    r"|(?<=\])[(\[]"  # Links.
    r"|&(?=#?\w+;)"  # An entity could spell any of these.
    r"|\|(?=\|)"  # Spoilers.
)
_TO_FULL_WIDTH = 0xFEE0
_TITLE_CHARS, _LINE_CHARS = 150, 600
_MOST_NAMED = 4
_MOST_IN_JSON = 32
_COSTS = {
    "hang": "the whole job stands still",
    "bad_numbers": "steps from there on may be wasted",
    "diverged": "steps from there on may be wasted",
    "memory_growth": "the job will die when memory runs out",
    "unhealthy": "the job may slow down or die",
}
VERDICT_ADVICE = {
    "failed_preflight": "nvres hosts --bad lists the hosts to leave out.",
    "left_out_by_preflight": "The cause may lie in the job's settings, so the host is not blamed.",
    "doubted_by_preflight": "",
    "evicted": "Have the host looked at, unless a later alert says that it was given back.",
    "given_back": "The host is not to blame. Look at the rank's own work, with nvres profile.",
}
"""The verdicts on hosts that are news. A health check that fails is a finding already."""
_UNTOLD = "the script does not tell where it resumes: it starts again from whatever it loads itself"
_HOW = {
    "in_process": "in place",
    "replaced": "with some new processes",
    "all_processes": "with all processes new",
}


def inert(text: str, limit: int = _LINE_CHARS) -> str:
    """One line in which no chat or mail program finds a mention or markup.

    Services escape in different ways, some in none, and a web hook may lead to any of them. So
    the signs that they would act on become their full-width forms.
    """
    line = clip(plain(text), limit).replace("`", "'")
    return _MARKUP.sub(lambda sign: chr(ord(sign[0]) + _TO_FULL_WIDTH), line)


def found(job: Job, told: Sequence[ToldFinding]) -> Alert:
    """For findings of one kind, the costliest first."""
    first, hosts = told[0].finding, _hosts_of(told)
    lines = [
        f"Found: {first.summary}",
        _culprit(first.ranks, told[0].hosts),
        _line(first),
        f"Cost: {_cost(first)}",
        f"Next: {next_step(first)}",
        *_others([_in_brief(each) for each in told[1:]]),
    ]
    alert = _alert(job, "finding", f"{first.id}", _heading(first.kind, hosts), lines)
    return replace(alert, hosts=hosts, findings=_findings(told), topics=(first.kind,))


def cleared(job: Job, told: Sequence[ToldFinding], *, is_last_of_kind: bool) -> Alert:
    first, hosts, last = told[0].finding, _hosts_of(told), job.restarts.last
    lines = [f"No longer: {_in_brief(told[0])}", *_others([_in_brief(each) for each in told[1:]])]
    if last and last.time + (last.phases.detect or 0) >= told[0].time:
        lines.append("The job has restarted since that was found.")
    heading = f"cleared: {_heading(first.kind, hosts)}"
    alert = _alert(job, "cleared", f"{first.id}/cleared", heading, lines)
    topics = (first.kind,) if is_last_of_kind else ()
    return replace(alert, hosts=hosts, findings=_findings(told), topics=topics)


def judged(job: Job, events: Sequence[Event]) -> Alert:
    """For events with one verdict on hosts. A web hook gets them as findings of that kind."""
    kind = str(events[0].verdict)
    findings = tuple(
        Finding(
            kind=kind,
            ranks=e.ranks,
            summary=e.text,
            advice=f"{e.detail} {VERDICT_ADVICE[kind]}".strip(),
            id=f"{kind}-{e.number}",
        )
        for e in events[:_MOST_IN_JSON]
    )
    hosts = tuple(sorted({host for event in events for host in event.hosts}))
    others = _others([event.text for event in events[1:]])
    lines = [f"Found: {events[0].text}", f"Next: {findings[0].advice}", *others]
    heading = f"{listing(hosts)} {kind.replace('_', ' ')}"
    event: AlertEvent = "finding"
    topics: tuple[str, ...] = (kind,)
    if kind == "given_back":  # All evicted hosts share one incident, which the last one closes.
        event, topics = "cleared", () if job.state.alerts.evicted else ("evicted",)
    alert = _alert(job, event, f"{findings[0].id}", heading, lines)
    return replace(alert, hosts=hosts, findings=findings, topics=topics)


def restarted(job: Job, restarts: Sequence[Restart], count: int, *, is_sequel: bool) -> Alert:
    """For `count` restarts, of which `restarts` are those still known, the oldest first."""
    last = restarts[-1]
    is_done = last.state == "done"
    heading = "restarted" if is_done else "restarting"
    cost = f"it has not run for {duration(job.now - last.time)}, and is still restarting"
    if is_done:
        is_untold = last.resumed_step is None and job.state.lost_steps.total is None
        lost_work = _UNTOLD if is_untold and last.steps_lost != 0 else what_was_lost(last)
        cost = f"{_time_of([last])} to restart {_HOW[last.how]}; {lost_work}"
    lines = [f"Cause: {in_words(last)}"]
    if last.cause not in BLAMELESS_CAUSES:
        lines += [_culprit(last.ranks, last.hosts), _line(last.finding)]
    lines.append(f"Cost: {cost}")
    if count > 1:
        heading = f"restarted {count} times"
        lost = [each.steps_lost for each in restarts]
        is_exact = len(restarts) == count and None not in lost
        steps = f"{'' if is_exact else 'at least '}{counted(sum(filter(None, lost)), 'step')}"
        lines.append(f"That was the last. They took {_time_of(restarts)}, and lost {steps}.")
    advice = last.finding.advice if last.finding else ""
    state = f"It runs again{job.state.budget.in_words()}." if is_done else "See what it waits for."
    if job.state.budget.used and job.state.budget.is_spent:
        # A Wrapper's restarts in place are not counted.
        fault = "fault that needs new processes" if job.phase.in_wrapper else "fault"
        state += f" No restart is left: the next {fault} ends the job."
    lines.append(f"Next: {advice} {state}" if job.state.alerts.end is None else "")
    name = f"restart-{last.generation}{'/outcome' if is_sequel else ''}"
    alert = _alert(job, "restart", name, heading, lines)
    # A rank's output may hold secrets, so it goes to no receiver.
    newest = tuple(replace(each, last_lines=()) for each in reversed(restarts[-_MOST_IN_JSON:]))
    return replace(alert, hosts=last.hosts, restarts=newest, topics=("restart",))


def ended(job: Job, outcome: Outcome) -> Alert:
    state, recovery = job.state, job.restarts.recovery
    record = f"{duration(job.now - state.started)}, with {counted(job.restarts.count, 'restart')}"
    if state.lost_steps.total:
        record += f" and {counted(state.lost_steps.total, 'step')} lost"
    if outcome.ok:
        alert = _alert(job, "finished", "finished", "finished", [f"It ran for {record}."])
        return replace(alert, topics=tuple(state.alerts.times))
    is_stopped = job.lifecycle.signalled or bool(job.lifecycle.before_silence)
    cause = recovery.record if recovery and not is_stopped else None
    why, *more = outcome.summary.split("\n", _MOST_NAMED)
    lines = [f"Cause: {why}", *(f"Also: {line}" for line in more)]
    if cause and cause.cause not in BLAMELESS_CAUSES:
        lines += [_culprit(cause.ranks, cause.hosts), _line(cause.finding)]
    advice = outcome.advice or "Start the job again once the cause is mended."
    if job.lifecycle.before_silence:
        advice = "See whether its hosts are up. If it was only suspended or cut off, it carries on."
    lines += [f"Cost: the job has stopped, after {record}", f"Next: {advice}"]
    # A job that was given up for its silence may wake, under a new term, and fail again.
    alert = _alert(job, "failed", f"failed-{state.serials.term}", "failed", lines)
    findings = (cause.finding,) if cause and cause.finding else ()
    hosts = cause.hosts if cause else ()
    if state.probes.finding and not (job.nodes.launches or is_stopped):
        failures = (event for event in job.events if event.verdict in PREFLIGHT_FAILURES)
        hosts = tuple(sorted({host for event in failures for host in event.hosts}))
        findings = (state.probes.finding,)
    return replace(alert, hosts=hosts, findings=findings, topics=("failure",))


def as_json(state: JobState, alert: Alert) -> dict[str, Any]:
    """A public format: add fields, never change them. Only `text` is made safe to render."""
    return {
        "schema": 1,
        "id": alert.id,
        "job": state.ref.name,
        "run": state.run,
        "event": alert.event,
        "time": alert.time,
        "text": "\n".join([alert.title, *alert.lines]),
        "hosts": alert.hosts,
        "finding": next(iter(alert.findings), None),
        "restart": next(iter(alert.restarts), None),
        "findings": alert.findings,
        "restarts": alert.restarts,
    }


def _alert(job: Job, event: AlertEvent, name: str, heading: str, lines: Iterable[str]) -> Alert:
    run = job.state.run
    when = datetime.fromtimestamp(job.now, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")
    lines = [*filter(None, lines), f"At {when}. For more: nvres explain {run}"]
    title = inert(f"Job {job.state.ref.name}: {heading}", _TITLE_CHARS)
    tidy = (inert(" ".join(line.split())) for line in lines)
    return Alert(f"{run}/{name}", event, job.now, title, tuple(tidy))


def _heading(kind: str, hosts: Sequence[str]) -> str:
    return kind.replace("_", " ") + (f" on {listing(hosts)}" if hosts else "")


def _culprit(ranks: tuple[int, ...], hosts: Sequence[str]) -> str:
    names = [name_ranks(ranks) if ranks else "", listing(hosts)]
    return f"Culprit: {' on '.join(filter(None, names)) or 'no single rank'}"


def _line(finding: Finding | None) -> str:
    return f"Line: {finding.location}" if finding and finding.location else ""


def _cost(finding: Finding) -> str:
    return step_cost(finding).removeprefix("costs ") or _COSTS.get(finding.kind, "not known")


def _time_of(restarts: Sequence[Restart]) -> str:
    """A restart's time goes on until all ranks have finished a step."""
    is_whole = all(each.phases.first_step is not None for each in restarts)
    return f"{'' if is_whole else 'at least '}{duration(sum(r.seconds or 0 for r in restarts))}"


def _in_brief(told: ToldFinding) -> str:
    facts = ", ".join(filter(None, [listing(told.hosts), step_cost(told.finding)]))
    return f"{told.finding.summary} ({facts})" if facts else told.finding.summary


def _others(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MOST_NAMED
    return [*(f"Also: {line}" for line in lines[:_MOST_NAMED]), f"And {more} more." * (more > 0)]


def _hosts_of(told: Sequence[ToldFinding]) -> tuple[str, ...]:
    return tuple(sorted({host for each in told for host in each.hosts}))


def _findings(told: Sequence[ToldFinding]) -> tuple[Finding, ...]:
    return tuple(each.finding for each in told[:_MOST_IN_JSON])
