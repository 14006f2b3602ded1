"""NaN or infinity, and where it first appeared."""

from collections.abc import Iterator
from dataclasses import replace

from nvres.wire.numerics import BadNumbers
from nvres.wire.text import name_ranks, plain
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.control.status import ProcessStatus

Reports = dict[int, BadNumbers]

_SECONDS_TO_REPORT = 5.0
_PLACES = {
    "input": "the model's input",
    "loss": "the loss",
    "gradient": "a gradient",
    "weights": "the weights",
}
_ANOMALY = "torch.autograd.set_detect_anomaly(True) names the operation."
_ADVICE = {
    "input": "Check that step's batch and how it is prepared, and drop or mend such samples.",
    "loss": "Look in that step's batch for what the loss can't take, such as no valid label, or a "
    "log or division of 0. If the same batch is fine elsewhere, have the GPU checked.",
    "gradient": "Look for sqrt, norm, log or pow at 0, or a torch.where whose other branch is not "
    f"finite. {_ANOMALY}",
    "weights": "Look for code that writes or loads weights or gradients on that rank alone. If "
    "there is none, have its GPU and memory checked.",
}
_ADVICE_FOR_ALL = {
    "input": _ADVICE["input"],
    "loss": "Lower the learning rate or clip gradients if the loss was rising. Else look for a log "
    "or division of 0, or an overflow in half precision.",
    "gradient": _ADVICE["gradient"],
    "weights": "Check the learning rate, the optimizer's eps, and any weights that were loaded. "
    f"If a gradient was first, {_ANOMALY}",
}


def detect(evidence: Evidence) -> Iterator[Finding]:
    # NaN may be what the job restarts for. It holds until a rank is heard of in the new generation.
    sent = evidence.symptoms(BadNumbers)
    if is_over := not (sent or any(each.pulse for each in evidence.ranks)):
        sent = replace(evidence, generation=evidence.generation - 1).symptoms(BadNumbers)
    reports = {rank: one for rank, one in sent.items() if one.where}
    if not reports:
        return
    lost = {each.label for each in evidence.ranks if each.out == "lost"}
    if not any(one.is_applied or rank in lost for rank, one in reports.items()):
        return  # The script may yet skip that update.
    is_old = any(one.is_old for one in reports.values())
    active = (each for each in evidence.ranks if each.rank is not None)
    if is_over or all(_has_had_its_say(each, reports.get(each.label), is_old) for each in active):
        yield _finding(reports)
    else:
        yield from (each for each in evidence.previous if each.kind == "bad_numbers")


def _has_had_its_say(rank: ProcessStatus, report: BadNumbers | None, is_old: bool) -> bool:
    """Until every rank has, the first to report may be one of many, or only infected."""
    if rank.out or (report and report.is_applied):
        return True
    is_stuck = rank.pulse is not None and rank.pulse.still >= _SECONDS_TO_REPORT
    return rank.reachable and (is_old or is_stuck)


def _first(reports: Reports) -> tuple[Reports, bool]:
    """The ranks on which it first showed, and whether it must have arisen on each of them."""
    by_tick = all(one.tick is not None for one in reports.values())
    times = {rank: (one.tick or 0) if by_tick else one.step for rank, one in reports.items()}
    earliest = min(times.values())
    first = {rank: one for rank, one in reports.items() if times[rank] == earliest}
    if any(one.is_stage for one in reports.values()):
        return first, False
    if spoilt := {rank: one for rank, one in first.items() if one.where == "weights"}:
        # Bad weights came from a peer, unless the peers' own were still good a tick later.
        return spoilt, by_tick and len(first) < len(reports)
    # A collective in the forward pass, as of batch norm, spreads a bad input at once.
    if by_tick and (fed := {rank: one for rank, one in first.items() if one.where == "input"}):
        return fed, True
    # Ranks that go bad together may share one forward pass, as under tensor parallelism.
    return first, by_tick or len(first) == 1


def _finding(reports: Reports) -> Finding:
    first, is_origin = _first(reports)
    one = first[min(first)]
    where, size = one.where or "weights", one.world_size
    is_named = is_origin and len(first) < size
    ranks = f" on {name_ranks(set(first))}" if is_named else ""
    if len(first) == size > 1:
        ranks = " on all ranks at once"
    summary = f"{'NaN' if one.is_nan else 'infinity'} first appeared at step {one.step} in "
    summary += f"{_PLACES[where]}{ranks}"
    if one.location:
        call = {"input": "passed in at", "weights": "before the backward pass at"}
        summary += f", {call.get(where, 'in the backward pass at')} {plain(str(one.location))}"
    is_applied = any(each.is_applied for each in reports.values())
    facts = [
        "the weights are no longer finite" if is_applied else "the job ended before the update"
    ]
    if where == "gradient":
        facts.append("the loss was still finite")
    if not is_origin and len(first) < size:
        facts.append(f"it showed on {name_ranks(set(first))}, but may have come from another rank")
    if later := reports.keys() - first.keys():
        facts.append(f"it then reached {name_ranks(later)}")
    advice = (_ADVICE if is_named else _ADVICE_FOR_ALL)[where]
    if any(each.is_stage for each in reports.values()):
        advice = f"Check that step's batch, and then each stage's output in turn. {advice}"
    if is_applied:
        advice += f" Go back to a checkpoint from before step {one.step}."
    return Finding(
        kind="bad_numbers",
        reason=where,
        ranks=tuple(sorted(first)) if is_named else (),
        summary=summary,
        advice=advice,
        evidence=tuple(facts),
        location=one.location,
        restart_helps=None if is_named and where == "weights" else False,
    )
