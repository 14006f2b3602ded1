"""The kit's one report, in Markdown."""

from collections import Counter
from dataclasses import dataclass, field

from tests.gpu.kit.outcomes import SKIPPED
from tests.gpu.kit.parts import CUT_SHORT, FAILED, NOT_RUN, PASSED

_TAIL_LINES, _LINE_LENGTH = 40, 400


@dataclass
class Report:
    facts: dict = field(default_factory=dict)
    parts: list = field(default_factory=list)
    tests: list = field(default_factory=list)
    shown: list = field(default_factory=list)
    """Parts whose output is a result, such as figures."""
    notes: list = field(default_factory=list)
    is_finished: bool = False

    @property
    def verdict(self):
        outcomes = {each.outcome for each in self.parts + self.tests}
        if FAILED in outcomes:
            return FAILED
        return PASSED if self.is_finished and outcomes <= {PASSED, SKIPPED} else "incomplete"

    def write(self, path):
        draft = path.with_suffix(".draft")
        draft.write_text("\n\n".join(self._blocks()) + "\n", encoding="utf-8")
        draft.replace(path)

    def _blocks(self):
        yield f"# nvres GPU kit: {self.verdict}"
        yield from self.notes
        if not self.is_finished:
            yield "The kit had not finished when it wrote this."
        yield _table(("Machine", ""), self.facts.items())
        yield _table(
            ("Part", "Outcome", "Seconds"),
            ((part.name, _outcome(part), f"{part.seconds:.0f}") for part in self.parts),
        )
        for part in self.shown:
            if part.output:
                yield from (f"## {part.name}", _tail(part.output, 100))
        if self.tests:
            counts = Counter(test.outcome for test in self.tests)
            yield "## Tests"
            yield ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) + "."
            yield _table(
                ("Test", "Outcome", "Seconds"),
                ((f"`{_name(t)}`", _outcome(t), f"{t.seconds:.0f}") for t in self.tests),
            )
        if troubles := list(self._troubles()):
            yield from ("## What failed or was cut short", *troubles)

    def _troubles(self):
        for part in self.parts:
            if part.outcome in (FAILED, CUT_SHORT):
                texts = (part.errors,) if part in self.shown else (part.output, part.errors)
                if tails := [_tail(text) for text in texts if text.strip()]:
                    yield from (f"### {part.name}: {part.outcome}", *tails)
        for test in self.tests:
            if test.outcome in (FAILED, CUT_SHORT):
                yield f"### `{_name(test)}`: {test.outcome}"
                yield from map(_tail, filter(str.strip, (test.error, test.output)))


def _name(test):
    return test.test.removeprefix("tests/gpu/")


def _outcome(each):
    word = f"**{each.outcome}**" if each.outcome in (FAILED, CUT_SHORT, NOT_RUN) else each.outcome
    return f"{word} ({each.why})" if each.why else word


def _table(headings, rows):
    def line(cells):
        texts = (" ".join(str(cell).split()).replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def _tail(text, count=_TAIL_LINES):
    lines = [line[:_LINE_LENGTH] for line in text.splitlines() if line.strip()][-count:]
    return "\n".join(["````text", *lines, "````"])
