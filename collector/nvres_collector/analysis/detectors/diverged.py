"""Replicas that should be equal are not."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nvres.wire.locations import Location
from nvres.wire.numerics import BadNumbers, Call, Checksums, Replica, Sample
from nvres.wire.text import counted, listing, name_ranks, plain
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence, name

Replicas = dict[int, Replica]
Samples = dict[int, Sample]
"""Of one tick, by rank."""

_NO_RESTART = "A restart won't help."


class _Cause(NamedTuple):
    reason: str
    words: str
    advice: str
    location: Location | None = None


def detect(evidence: Evidence) -> Iterator[Finding]:
    if any(one.is_applied for one in evidence.symptoms(BadNumbers).values()):
        return  # That says more, and NaN need not have the same bits everywhere.
    groups: defaultdict[str, Replicas] = defaultdict(dict)
    for rank, checksums in evidence.symptoms(Checksums).items():
        for replica in checksums.replicas:
            if replica.samples:
                groups[replica.name][rank] = replica
    # A finding keeps its first words, since the samples that tell when and why are soon gone.
    before = {each.ranks: each for each in evidence.previous if each.kind == "diverged"}
    found: dict[tuple[int, ...], Finding] = {}
    for group in groups.values():
        if any(replica.size != len(group) for replica in group.values()):
            continue
        newest = _at(min(replica.samples[-1].tick for replica in group.values()), group)
        if newest and _agree(newest):
            continue
        if finding := _compare(group):
            found.setdefault(finding.ranks, before.get(finding.ranks, finding))
        elif not newest:  # One rank's samples are late, which clears nothing.
            found |= {ranks: each for ranks, each in before.items() if group.keys() >= set(ranks)}
    yield from found.values()


def _at(tick: int, group: Replicas) -> Samples | None:
    found = {rank: s for rank, each in group.items() for s in each.samples if s.tick == tick}
    return found if len(found) == len(group) else None


def _agree(samples: Samples) -> bool:
    return len({sample.sums for sample in samples.values()}) == 1


def _compare(group: Replicas) -> Finding | None:
    ticks = (sample.tick for sample in next(iter(group.values())).samples)
    common = [samples for tick in ticks if (samples := _at(tick, group))]
    apart: list[Samples] = []
    while common and not _agree(common[-1]):
        apart.insert(0, common.pop())
    if len(apart) < 2:
        return None  # A script may perturb its weights for a moment.
    odd = _odd_ones(apart[-1])
    equal = common[-1] if common else None
    cause = _unsynced(group, odd) or _cause(group, odd, [*common[-1:], *apart[:2]], equal)
    who = "the replicas' weights differ"
    if odd:
        who = f"the weights of {name_ranks(odd)} differ from the other replicas'"
    summary = f"{who} since step {_step(apart[0])} or earlier: {cause.words}"
    if cause.location:
        summary += f", at {plain(str(cause.location))}"
    return Finding(
        kind="diverged",
        reason=cause.reason,
        ranks=odd,
        summary=summary,
        advice=cause.advice,
        evidence=tuple(_facts(group, apart[0], equal)),
        location=cause.location,
        restart_helps=None if cause.reason == "changed" else False,
    )


def _odd_ones(samples: Samples) -> tuple[int, ...]:
    """Those that differ from what at least half agree on, if no other weights are as common."""
    (usual, count), (_, next_count) = Counter(s.sums for s in samples.values()).most_common(2)
    if count == next_count or 2 * count < len(samples):
        return ()
    return tuple(sorted(rank for rank, sample in samples.items() if sample.sums != usual))


def _step(samples: Samples) -> int:
    return max(sample.step for sample in samples.values())


def _line(group: Replicas, call: Call, ranks: tuple[int, ...] = ()) -> Location | None:
    lines = ((group[rank].lines or {}).get(call) for rank in (*ranks, *sorted(group)))
    return next(filter(None, lines), None)


def _unsynced(group: Replicas, odd: tuple[int, ...]) -> _Cause | None:
    reasons = {replica.unsynced for replica in group.values()}
    if odd and None not in reasons:
        return None  # Most are equal, so the script averages its gradients by other means.
    if "bypass" in reasons:
        return _Cause(
            "bypass",
            "gradients are not averaged, because the forward pass goes round the DDP wrapper",
            f"Call the wrapper, as in model(...), and not model.module. {_NO_RESTART}",
            _line(group, "bypass"),
        )
    if "no_sync" in reasons:
        return _Cause(
            "no_sync",
            "gradients are not averaged, because every pass of a step is under no_sync()",
            f"Run each step's last forward and backward pass outside no_sync(). {_NO_RESTART}",
            _line(group, "no_sync"),
        )
    return None


def _cause(
    group: Replicas, odd: tuple[int, ...], around: list[Samples], equal: Samples | None
) -> _Cause:
    """`around` has the last samples that were equal, if any, and the first two that were not."""

    def spread(value: Callable[[Sample], float | None]) -> list[float]:
        for samples in around:
            if len(values := {v for s in samples.values() if (v := value(s)) is not None}) > 1:
                return sorted(values)
        return []

    since = next(iter(equal.values())).tick if equal else 0
    loads = tuple(rank for rank, sample in around[-1].items() if sample.loaded >= since)
    if spread(lambda sample: sample.skipped):
        advice = (
            "Have all ranks take or skip each optimizer step together: all-reduce the decision."
        )
        words = "not all ranks took every optimizer step"
        return _Cause("skipped_step", words, f"{advice} {_NO_RESTART}", _line(group, "step", odd))
    if rates := spread(lambda sample: sample.rate):
        advice = "Step the scheduler on every rank, and all-reduce any metric that it goes by."
        words = f"learning rates differ, from {rates[0]:.3g} to {rates[-1]:.3g}"
        return _Cause("learning_rate", words, f"{advice} {_NO_RESTART}")
    if spread(lambda sample: sample.gradient):
        advice = "Clip and scale gradients alike on every rank, and check any communication hook."
        words = "gradients differ between ranks after the all-reduce"
        return _Cause("gradients", words, f"{advice} {_NO_RESTART}", _line(group, "clip", odd))
    loads = loads if equal else _loaders(group)
    if loads and (not odd or set(loads) == set(odd)):
        advice = "Load the same weights on every rank, or load them before wrapping in DDP."
        words = f"{name_ranks(loads)} loaded weights after DDP had made them equal"
        return _Cause("loaded", words, f"{advice} {_NO_RESTART}", _line(group, "load", loads))
    return _Cause(
        "changed",
        "they got the same gradients, so something else changed the weights or the optimizer",
        "Look for code that writes weights or optimizer state on some ranks only. If there is "
        "none, have the hardware checked, and restart from an earlier checkpoint.",
    )


def _loaders(group: Replicas) -> tuple[int, ...]:
    return tuple(rank for rank, replica in group.items() if "load" in (replica.lines or {}))


def _facts(group: Replicas, first: Samples, equal: Samples | None) -> Iterator[str]:
    versions = len({sample.sums for sample in first.values()})
    ranks = name_ranks(set(group))
    yield f"at step {_step(first)}, {ranks} had {counted(versions, 'version')} of the weights"
    if equal:
        yield f"they were still equal at step {_step(equal)}"
    columns = zip(*(sample.sums for sample in first.values()), strict=False)
    parts = zip(next(iter(group.values())).parts, columns, strict=False)
    if differing := [name(part) for part, sums in parts if len(set(sums)) > 1]:
        yield f"the differences are in {listing(differing)}"
