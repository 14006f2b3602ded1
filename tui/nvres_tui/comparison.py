"""Two runs side by side, as figures and as text. The JSON is a public format: only add fields."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from nvres.wire.packed_timings import pack
from nvres.wire.text import counted, listing, name_ranks
from nvres.wire.views import ENDED_STATES, View
from nvres_collector.analysis import run_changes
from nvres_collector.analysis.run_blocks import OUTSIDE, Read, RunBlocks, Unmeasurable, measure
from nvres_collector.analysis.run_changes import Change, Gate, RankChange, SectionChange
from nvres_collector.control.versions import HOSTS_NAMED
from nvres_collector.journal import Journal
from nvres_collector.journal.facts import RunFacts, VersionChange, facts_of, version_changes
from nvres_collector.timings_csv import read_timings
from nvres_tui.output import TIME_PARTS, duration, percent, print_note, table

_NOTABLE_SHARE = 0.01
_NOTABLE_GOODPUT = 0.02


class Comparison(View, frozen=True, kw_only=True):
    schema: int = 1
    first: RunFacts
    second: RunFacts
    step: Change | None = None
    """None if a run's timings don't allow it, and then a note says why."""
    step_with_pauses: Change | None = None
    sections: tuple[SectionChange, ...] = ()
    ranks: tuple[RankChange, ...] = ()
    versions: tuple[VersionChange, ...]
    gate: Gate | None = None
    notes: tuple[str, ...]


@dataclass
class _Run:
    facts: RunFacts
    hosts: dict[int, str]
    read: Read
    notes: list[str]


def compare(sources: Sequence[Journal | Path], fail_above: float | None) -> Comparison:
    """Of two journals or CSV files."""
    runs = [_of_file(each) if isinstance(each, Path) else _of_journal(each) for each in sources]
    by_sections = any(isinstance(each, Path) for each in sources)
    blocks: list[RunBlocks] = []
    lacks: list[str] = []
    for run in runs:
        try:
            blocks.append(measure(run.read, by_sections=by_sections))
            run.facts = replace(run.facts, steps=blocks[-1].steps)
        except Unmeasurable as lack:
            lacks.append(f"{run.facts.name} {lack}")
    notes = [note for run in runs for note in run.notes] + lacks
    if by_sections:
        notes.append("a CSV has no whole steps, so a step is the longest sum of a rank's sections")
    if len({each.on_gpu for each in blocks}) > 1 and not by_sections:
        notes.append("one run was timed on its GPUs' clocks, and the other on its CPUs'")
    first, second = (run.facts for run in runs)
    found = Comparison(
        first=first,
        second=second,
        versions=tuple(version_changes(first, second)),
        notes=tuple(dict.fromkeys(notes)),
    )
    if not lacks:
        return _with_timings(found, blocks[0], blocks[1], runs[1].hosts, fail_above)
    if fail_above is None:
        return found
    return replace(found, gate=Gate(percent=fail_above, result="unknown", why=lacks[0]))


def _of_journal(journal: Journal) -> _Run:
    (facts, hosts), notes = facts_of(journal), []
    if unfinished := _why_unfinished(facts):
        notes.append(unfinished)
    if journal.timings_are_thinned():
        notes.append(f"the journal of {facts.name} was thinned, so its later steps weigh more")
    return _Run(facts, hosts, journal.packed_batches, notes)


def _why_unfinished(run: RunFacts) -> str:
    if run.state in (None, "finished"):
        return ""
    return f"{run.name} {'failed' if run.state in ENDED_STATES else 'has not ended'}"


def _of_file(path: Path) -> _Run:
    batches = read_timings(path, on_note=print_note)
    packed = [(generation, ((rank,), pack([timings]))) for generation, rank, timings in batches]
    size = len({ranks for _, (ranks, _) in packed})
    return _Run(RunFacts(name=str(path), world_size=size), {}, lambda: packed, [])


def _with_timings(
    found: Comparison,
    first: RunBlocks,
    second: RunBlocks,
    hosts: dict[int, str],
    fail_above: float | None,
) -> Comparison:
    step, with_pauses = run_changes.step_changes(first, second)
    gate = None if fail_above is None else run_changes.gate(first, second, fail_above)
    if gate and gate.result == "passed" and (unfinished := _why_unfinished(found.second)):
        gate = replace(
            gate, result="unknown", why=f"{unfinished}; in the steps it took, {gate.why}"
        )
    return replace(
        found,
        step=step,
        step_with_pauses=with_pauses,
        sections=tuple(run_changes.section_changes(first, second)),
        ranks=tuple(run_changes.rank_changes(first, second, hosts)),
        gate=gate,
    )


def lines(found: Comparison) -> list[str]:
    first, second = found.first, found.second
    text = [f"First:  {_title(first)}", f"Second: {_title(second)}", ""]
    if found.step and found.step_with_pauses:
        text += [_headline(found.step), *map(_rank_line, found.ranks), ""]
        rows = list(_time_rows(found.step, found.step_with_pauses, found.sections))
        text += [*table(("A STEP", "KIND", "FIRST", "SECOND", "CHANGE", "NOISE", ""), rows), ""]
    else:
        text += ["The steps can't be compared.", ""]
    text += table(("THE RUN", "FIRST", "SECOND", ""), list(_fact_rows(found)))
    notes = (*_mixed_versions(first), *_mixed_versions(second), *found.notes)
    return text + [""] * bool(notes) + [f"Note: {note}" for note in notes]


def _title(run: RunFacts) -> str:
    return f"{run.name}, {counted(run.steps, 'step')} after warm-up" if run.steps else run.name


def _headline(step: Change) -> str:
    share, noise = step.second / step.first - 1, (step.noise or 0) / step.first
    if step.verdict != "same":
        return f"The second's step is {abs(share):.1%} {step.verdict} (± {noise:.1%})."
    return f"The step has not changed beyond the runs' noise ({share:+.1%} ± {noise:.1%})."


def _rank_line(change: RankChange) -> str:
    hosts = f" on {listing(change.hosts)}" if change.hosts else ""
    who, is_one = f"{name_ranks(change.ranks).capitalize()}{hosts}", len(change.ranks) == 1
    where = "outside any section" if change.section == OUTSIDE else f"in {change.section}"
    times = f"{duration(change.first)}, then {duration(change.second)}"
    most = "" if is_one else f" on rank {change.ranks[0]}"
    return f"{who} got {change.verdict} {where}, unlike the others: {times}{most}."


def _time_rows(
    step: Change, with_pauses: Change, sections: Sequence[SectionChange]
) -> Iterator[tuple[object, ...]]:
    yield "in all", None, *_cells(step)
    if max(with_pauses.first / step.first, with_pauses.second / step.second) > 1 + _NOTABLE_SHARE:
        yield "with pauses", None, *_cells(with_pauses)
    for each in sections:
        is_notable = max(each.first, each.second) > _NOTABLE_SHARE * step.first
        if is_notable or each.name != OUTSIDE:
            yield f"  {each.name}", each.kind, *_cells(each)


def _cells(change: Change) -> tuple[str, ...]:
    size = change.second - change.first
    return (
        duration(change.first),
        duration(change.second),
        f"{'-' if size < 0 else '+'}{duration(abs(size))}",
        duration(change.noise),
        "" if change.verdict == "same" else change.verdict,
    )


def _fact_rows(found: Comparison) -> Iterator[tuple[str, ...]]:
    first, second = found.first, found.second
    yield _fact("ranks", first.world_size, second.world_size)
    if first.state is None and second.state is None:
        return
    yield _fact("restarts", first.restart_count, second.restart_count)
    goodputs = percent(first.goodput), percent(second.goodput)
    yield _fact("goodput", *goodputs, remark=_goodput_remark(first, second))
    counts = (run.hosts and len(run.hosts) for run in (first, second))
    yield _fact("hosts", *counts, remark=_hosts_remark(first, second))
    for each in found.versions:
        yield _fact(each.name, ", ".join(each.first) or None, ", ".join(each.second) or None)


def _fact(name: str, *values: object, remark: str | None = None) -> tuple[str, ...]:
    if remark is None:
        remark = "changed" if None not in values and len(set(values)) > 1 else ""
    return name, *("unknown" if each is None else str(each) for each in values), remark


def _goodput_remark(first: RunFacts, second: RunFacts) -> str:
    """Names the loss that moved most in the same direction. Goodput counts a slow step as kept."""
    before, after = first.time_spent, second.time_spent
    if first.goodput is None or second.goodput is None or not (before and after):
        return ""
    if abs(change := second.goodput - first.goodput) < _NOTABLE_GOODPUT:
        return ""
    shares = {
        words: [(getattr(spent, name) or 0) / (spent.total or 1) for spent in (before, after)]
        for name, words in TIME_PARTS.items()
        if name not in ("training", "stragglers", "other_slowdowns")
    }
    words, (was, now) = max(shares.items(), key=lambda item: (item[1][0] - item[1][1]) * change)
    explains = (was - now) / change > 1 / 3
    cause = f": {words} {was:.0%} of the time, then {now:.0%}" if explains else ""
    return f"{'lower' if change < 0 else 'higher'}{cause}"


def _hosts_remark(first: RunFacts, second: RunFacts) -> str:
    if first.hosts is None or second.hosts is None:
        return ""
    gone, new = set(first.hosts) - set(second.hosts), set(second.hosts) - set(first.hosts)
    parts = (new and f"new: {listing(sorted(new))}", gone and f"gone: {listing(sorted(gone))}")
    return "; ".join(part for part in parts if isinstance(part, str))


def _mixed_versions(run: RunFacts) -> Iterator[str]:
    for name, hosts_by_version in run.versions.items():
        if len(hosts_by_version) > 1:
            parts = (f"{version} on {_some(hosts)}" for version, hosts in hosts_by_version.items())
            yield f"the ranks of {run.name} differ in {name}: {'; '.join(parts)}"


def _some(hosts: Sequence[str]) -> str:
    return ", ".join(hosts[: HOSTS_NAMED - 1]) + " and more" * (len(hosts) >= HOSTS_NAMED)
