"""The page of Markdown that `nvres explain` writes. A job's text is never read as markup."""

import re
from collections.abc import Iterable, Sequence

from nvres.wire import text
from nvres.wire.text import counted, name_ranks
from nvres.wire.views import CollectiveView, Finding, LastLines, Restart, Snapshot, StackGroup
from nvres_tui import output

_MARKUP = re.compile(
    r"[\\`*<>|~#$]|&(?=#?\w+;)|(?<=\])\("
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore within a word marks nothing.
)
_BLOCK_START = re.compile(r"^(\d+(?=[.)](\s|$))|(?=[-+=\[]))")
_COMMAND = re.compile(r"(`[^`]+`)")
_MOST_FINDINGS = 5
_MOST_ROWS = 10
_MOST_RESTARTS = 5
_MOST_STACKS = 3
_MOST_HOSTS = 4
_STACK_LINES, _STACK_HEAD = 20, 6

Block = list[str]
"""The lines of one paragraph, list or table."""


class ExplainedFinding(Finding, frozen=True, kw_only=True):
    """As JSON this is a public format."""

    hosts: tuple[str, ...] = ()
    holds: bool = True
    """False if it was over by the time of the last status."""


def run_page(
    snapshot: Snapshot, is_live: bool, findings: Sequence[ExplainedFinding], traceback: str = ""
) -> list[str]:
    """`traceback` is that of the fault that ended the run."""
    facts = (
        f"Run {snapshot.run}",
        counted(snapshot.world_size, "rank"),
        None if snapshot.step is None else f"step {snapshot.step}",
        f"{output.duration(snapshot.time - snapshot.started)} "
        f"up to {output.local_time(snapshot.time)}",
    )
    title = output.title(snapshot.job, snapshot.state, snapshot.simulated, is_live)
    blocks = [[f"# {_escaped(title)}"], [_escaped(", ".join(filter(None, facts)) + ".")]]
    # The launcher's verdict often repeats the finding that follows.
    if snapshot.outcome and not any(each.summary in snapshot.outcome for each in findings):
        blocks.append(_lines_of(snapshot.outcome))
    if not findings:
        blocks.append([_nothing_found(snapshot)])
    blocks += _findings(findings)
    shown = {stack for finding in findings[:_MOST_FINDINGS] for stack in finding.evidence}
    if traceback and traceback not in shown:
        blocks += [["## Traceback"], _stack(traceback)]
    blocks += _last_lines(snapshot.last_lines, findings[0].ranks if findings else (), "##")
    blocks += _stacks([group for group in snapshot.stacks if group.text not in shown])
    blocks += _restarts(snapshot.restarts, snapshot.restart_count, snapshot.last_lines)
    return _page([*blocks, *_notes(snapshot.notes)])


def folder_page(
    folder: str, ranks: Sequence[int], findings: Sequence[ExplainedFinding], notes: Sequence[str]
) -> list[str]:
    blocks = [
        [f"# Flight-recorder dumps in {_escaped(folder)}"],
        [f"Read {counted(len(ranks), 'dump')}, of {name_ranks(list(ranks))}."],
    ]
    if not findings:
        blocks.append(
            [
                "No collective is unfinished in these dumps, so they show no hang.",
                "A rank that waits in a send or a receive shows only under NCCL, not under gloo.",
            ]
        )
    return _page([*blocks, *_findings(findings), *_notes(notes)])


def _nothing_found(snapshot: Snapshot) -> str:
    if snapshot.state not in ("running", "finished") or snapshot.restart_count:
        return "nvres has no finding."
    if not snapshot.scored:
        return "Nothing is known to be wrong, but no rank has a score."
    tense = "is" if snapshot.state == "running" else "was"
    return f"The job {tense} healthy: no findings, with {counted(snapshot.scored, 'rank')} scored."


def _findings(findings: Sequence[ExplainedFinding]) -> list[Block]:
    blocks = [block for finding in findings[:_MOST_FINDINGS] for block in _finding(finding)]
    if more := findings[_MOST_FINDINGS:]:
        blocks += [["## Other findings"], _list([each.summary for each in more])]
    return blocks


def _finding(finding: ExplainedFinding) -> list[Block]:
    heading = finding.kind.replace("_", " ").capitalize()
    heading += f": {finding.reason}" if finding.reason else ""
    facts = {
        "Hosts" if finding.kind == "preflight" else "Culprit": _culprit(finding),
        "Line": finding.location and text.full_location(finding.location),
        "Section": finding.section,
        "Cost": text.step_cost(finding).removeprefix("costs "),
    }
    blocks = [
        [f"## {_escaped(heading)}{'' if finding.holds else ' (earlier in the run)'}"],
        _lines_of(finding.summary),
        [f"- **{name}:** {_inline(value)}" for name, value in facts.items() if value],
    ]
    if finding.collectives:
        blocks += [["### Who is in which collective"], *_collectives(finding.collectives)]
    if finding.evidence:
        stacks = [each for each in finding.evidence if "\n" in each]
        remarks = [each for each in finding.evidence if "\n" not in each]
        blocks += [["### Evidence"], _list(remarks), *map(_stack, stacks)]
    return [*blocks, ["### Next step"], [_with_commands(text.next_step(finding))]]


def _culprit(finding: ExplainedFinding) -> str:
    hosts = ", ".join(finding.hosts[:_MOST_HOSTS])
    if more := finding.hosts[_MOST_HOSTS:]:
        hosts += f" and {counted(len(more), 'more host')}"
    if not finding.ranks:
        return hosts if finding.kind == "preflight" else "no rank is singled out"
    return name_ranks(finding.ranks, most_runs=32) + (f" on {hosts}" if hosts else "")


def _collectives(collectives: Sequence[CollectiveView]) -> list[Block]:
    shown = collectives[:_MOST_ROWS]
    columns = {
        "Who": [name_ranks(each.ranks) for each in shown],
        "In": [each.name for each in shown],
        "Sizes": [text.shapes(each) for each in shown],
        "Group": [each.group or "" for each in shown],
        "Called at": [str(each.location or "") for each in shown],
        "Waits for": [name_ranks(each.missing) if each.missing else "" for each in shown],
    }
    known = {name: cells for name, cells in columns.items() if any(cells)}
    padded = []
    for name, cells in known.items():
        column = [name, *map(_inline, cells)]
        width = max(3, *map(len, column))
        padded.append([cell.ljust(width) for cell in (name, "-" * width, *column[1:])])
    rows = zip(*padded, strict=True)
    return [[f"| {' | '.join(row)} |" for row in rows], _left_out(collectives, _MOST_ROWS)]


def _stacks(groups: Sequence[StackGroup]) -> list[Block]:
    answered = [(group.ranks, group.text) for group in groups if group.text]
    blocks = [["## Stacks"]] if answered else []
    for ranks, stack in answered[:_MOST_STACKS]:
        blocks += [[f"{name_ranks(ranks).capitalize()}:"], _stack(stack)]
    return blocks


def _last_lines(
    dead: Sequence[LastLines], culprits: Sequence[int], level: str, when: str = ""
) -> list[Block]:
    """One rank's, since the others mostly died of it or like it."""
    if not dead:
        return []
    shown = min(dead, key=lambda each: each.rank not in culprits)
    heading = f"Last lines of rank {shown.rank} on {shown.host}{when}"
    return [[f"{level} {_inline(heading)}"], _fenced(list(map(text.plain, shown.lines)))]


def _restarts(restarts: Sequence[Restart], total: int, fatal: Sequence[LastLines]) -> list[Block]:
    shown = restarts[-_MOST_RESTARTS:]
    heading = f"The last {len(shown)} of {total} restarts" if total > len(shown) else "Restarts"
    lines = []
    for each in shown:
        lines.append(
            f"- {_escaped(f'{output.local_time(each.time)}, {output.restart_line(each)}')}"
        )
        lines += [f"  - {line}" for line in _restart_details(each)]
    traceback = next((each.traceback for each in reversed(shown) if each.traceback), None)
    last = [["The last traceback:"], _stack(traceback)] if traceback else []
    died = next((each for each in reversed(shown) if each.last_lines), None)
    if died and died.last_lines != fatal:
        last += _last_lines(
            died.last_lines, died.ranks, "###", f", before generation {died.generation}"
        )
    return [[f"## {heading}"], lines, *last] if shown else []


def _restart_details(restart: Restart) -> Iterable[str]:
    if restart.hosts:
        yield f"Host: {_escaped(', '.join(restart.hosts[:_MOST_HOSTS]))}"
    if finding := restart.finding:
        if finding.summary not in restart.detail:
            yield _escaped(finding.summary)
        if finding.location:
            yield f"Line: {_escaped(text.full_location(finding.location))}"
        yield f"Next step: {_with_commands(text.next_step(finding))}"
    if restart.resumed_step is not None:
        yield f"It {_escaped(text.what_was_lost(restart))}"


def _notes(notes: Sequence[str]) -> list[Block]:
    return [["## Notes"], [f"- {_escaped(note)}" for note in notes]] if notes else []


def _list(items: Sequence[str]) -> Block:
    more = [f"- {line}" for line in _left_out(items, _MOST_ROWS)]
    return [*(f"- {_escaped(item)}" for item in items[:_MOST_ROWS]), *more]


def _left_out(items: Sequence[object], shown: int) -> Block:
    return [f"`--json` has {len(items) - shown:,} more."] if len(items) > shown else []


def _lines_of(words: str) -> Block:
    return _stack(words) if "\n" in words.strip() else [_escaped(words)]


def _stack(stack: str) -> Block:
    lines = text.plain_lines(text.fold_stack(stack)).split("\n")
    if len(lines) > _STACK_LINES:
        lines = [*lines[:_STACK_HEAD], "  ...", *lines[_STACK_HEAD + 1 - _STACK_LINES :]]
    return _fenced(lines)


def _fenced(lines: Block) -> Block:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", "\n".join(lines)))])
    return [f"{fence}text", *lines, fence]


def _with_commands(advice: str) -> str:
    """Advice has commands in backticks. They stay code, within which nothing is markup."""
    parts = _COMMAND.split(text.plain(advice).strip())
    if not all(parts[2:-1:2]):  # Two that touch would make a longer mark.
        return _escaped(advice)
    parts[::2] = map(_inline, parts[::2])
    return _BLOCK_START.sub(r"\1\\", "".join(parts), count=1)


def _inline(words: str) -> str:
    """Escapes no more than it must, since the page is also read as it is."""
    return _MARKUP.sub(r"\\\g<0>", text.plain(words))


def _escaped(words: str) -> str:
    """For text that begins a line, where it could also begin a list or a heading."""
    return _BLOCK_START.sub(r"\1\\", _inline(words).strip(), count=1)


def _page(blocks: Iterable[Block]) -> list[str]:
    return [line for block in blocks if block for line in (*block, "")][:-1]
