"""Pauses that come and go: a logger, garbage collection, a save, or a loader's workers starting."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean

from nvres.wire.stalls import Stalls
from nvres.wire.text import counted, duration, name_ranks, plain
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence, percent
from nvres_collector.analysis.stalls import Case, costly_cases

_SECTIONS = {"loader": "data", "gc": "gc"}
_WORDS = {
    "gc": (
        "for garbage collection",
        "Call gc.freeze() once the model and data are loaded, or gc.disable() and then "
        "gc.collect() rarely, on the same step on all ranks.",
    ),
    "save": (
        "to save",
        "Save less often, or in the background, as torch.distributed.checkpoint.async_save does.",
    ),
    "epoch": (
        "while the loader starts an epoch",
        "Pass persistent_workers=True to the DataLoader, or make its epochs longer.",
    ),
    "loader": (
        "for a batch",
        "Look for samples or shards that are slow to read, and raise prefetch_factor.",
    ),
    "other": ("", "Do that work in a background thread, or less often."),
}


def detect(evidence: Evidence) -> Iterator[Finding]:
    for case in costly_cases(evidence.symptoms(Stalls), evidence.previous):
        yield _finding(case, evidence.are_all(case.ranks))


def _finding(case: Case, is_everyone: bool) -> Finding:
    stall, pauses, location = case.worst, case.pauses, case.location
    why, advice = _WORDS["epoch" if stall.at_new_epoch else stall.cause]
    who = "every rank" if is_everyone else name_ranks(case.ranks)
    gaps = [later.step - earlier.step for earlier, later in pairwise(pauses)]
    is_regular = min(gaps) == max(gaps)
    parts = (
        f"{who} stall{'s' * (is_everyone or len(case.ranks) == 1)} for {duration(case.length)}",
        why,
        f"at {location}" if location else "",
        f"{'about ' * (not is_regular)}every {counted(round(fmean(gaps)), 'step')}",
    )
    steps = ", ".join(str(pause.step) for pause in pauses)
    evidence = [f"one pause every {duration(case.period)}, lately after steps {steps}"]
    if stall.inside:
        evidence.append(plain(f"it is inside {stall.inside} meanwhile"))
    if not is_everyone:
        evidence.append("the other ranks only wait for it")
    return Finding(
        kind="stall",
        ranks=() if is_everyone else case.ranks,
        section=_SECTIONS.get(stall.cause),
        cost=case.cost,
        location=location,
        summary=plain(
            f"{' '.join(filter(None, parts))}, which takes {percent(case.cost)} of the job's time"
        ),
        advice=f"{advice} A restart would not help.",
        evidence=tuple(evidence),
        restart_helps=False,
    )
