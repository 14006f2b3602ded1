"""The timeline, newest first, and the detail of one event."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import asdict, replace
from textual.content import Content
from textual.message import Message
from textual.widgets import OptionList

from nvres.wire.operator import EventDetail, Frame, Wanted
from nvres.wire.text import name_ranks, next_step
from nvres.wire.views import Event, Finding, Restart, RestartTimings
from nvres_tui.dashboard import text
from nvres_tui.dashboard.stacks import collective_lines, stack_lines
from nvres_tui.dashboard.text import DIM, flow, labelled, line, pad, paragraph
from nvres_tui.dashboard.widgets import CursorList, ListPanel, TextPanel
from nvres_tui.output import HOW_RESTARTED, local_time, measured_until

_ROOM_FOR_BARS = 20
_KIND_STYLES = {
    "restart": text.WARN_BOLD,
    "resumed": text.GOOD,
    "lost": text.BAD,
    "cleared": text.GOOD,
    "health": text.WARN,
    "finding": text.WARN,
    "order": text.ACCENT,
}


class EventList(ListPanel):
    @dataclass
    class Clicked(Message):
        """An event was clicked in a list that has no cursor, and no room for its detail."""

        number: Hashable

    def add_wants(self, wanted: Wanted) -> Wanted:
        events = self.state.events
        number = events[self.index].number if events and self.has_cursor else None
        return replace(wanted, events=True, event=number)

    def go_to(self, index: int) -> None:
        super().go_to(index)
        if self.index == 0:  # On the first line, the cursor follows the newest event.
            self.pinned = None

    def on_option_list_option_selected(self, message: OptionList.OptionSelected) -> None:
        if not self.has_cursor and message.option_index < len(self.keys):
            self.post_message(self.Clicked(self.keys[message.option_index]))

    def redraw(self) -> None:
        events = self.state.events
        has_older = bool(events) and events[-1].number > 1
        self.set_title("Timeline · newest first" + " · `nvres events` has older ones" * has_older)
        nothing = None if events else line((" Nothing has happened yet.", DIM))
        self.show({event.number: _item(event) for event in events}, nothing)


@lru_cache(maxsize=1024)
def _item(event: Event) -> Content:
    kind = pad(event.kind, 9), _KIND_STYLES.get(event.kind, DIM)
    return CursorList.item(line((f" {text.time_of_day(event.time)}  ", DIM), kind, event.text))


class EventPanel(TextPanel):
    _detail: EventDetail | None = None

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.event and self._detail and frame.event.event != self._detail.event:
            self.scroll_home(animate=False)
        self._detail = frame.event

    def write(self, width: int) -> list[Content]:
        if self._detail is None:
            self.set_title("Event")
            return []
        event, restart = self._detail.event, self._detail.restart
        self.set_title(f"{local_time(event.time)} · generation {event.generation}")
        lines = [*paragraph(event.text, width, text.BOLD)]
        if restart:
            lines += flow(_restart_facts(restart), width)
            if restart.detail not in event.text:
                lines += paragraph(restart.detail, width)
            if restart.finding:
                lines += _cause_lines(restart.finding, f"{event.text} {restart.detail}", width)
            phases = phase_bars if self.room.height >= _ROOM_FOR_BARS else _phase_words
            lines += phases(restart.phases, width)
        if stack := (restart and restart.traceback) or event.detail:
            lines += [text.BLANK, *stack_lines(stack, width, self.is_unfolded)]
        for dead in restart.last_lines if restart else ():
            heading = f"Last lines of rank {dead.rank} on {dead.host}"
            lines += [text.BLANK, line((heading, text.HEADING))]
            lines += paragraph("\n".join(dead.lines), width, lead=("  ", ""))
        return lines


def _cause_lines(finding: Finding, said: str, width: int) -> list[Content]:
    summary = () if finding.summary in said else paragraph(finding.summary, width)
    advice = paragraph(next_step(finding), width, lead=("→ ", DIM))
    return [*summary, *collective_lines(finding, width), *advice]


def _restart_facts(restart: Restart) -> list[Content]:
    is_done, lost = restart.state == "done", restart.steps_lost
    at_least = "at least " * restart.steps_lost_is_lower_bound
    facts = {
        "cause": text.words(restart.cause),
        "reason": restart.finding and restart.finding.reason,
        "on": name_ranks(restart.ranks) if restart.ranks else None,
        "host": ", ".join(restart.hosts[:3]) + "…" * (len(restart.hosts) > 3),
        "asked by": restart.asked_by,
        "at step": None if restart.step is None else str(restart.step),
        "steps lost": None if lost is None else f"{at_least}{lost:,}",
        "restarted": HOW_RESTARTED[restart.how],
        "took": restart_duration(restart) if is_done else None,
        "state": None if is_done else restart.state,
    }
    return [labelled(name, value) for name, value in facts.items() if value]


def restart_duration(restart: Restart) -> str:
    return f"{text.duration(restart.seconds)} {measured_until(restart)}"


def phase_bars(phases: RestartTimings, width: int) -> list[Content]:
    known = _known_phases(phases)
    total = sum(known.values()) or 1
    return [
        line(
            (pad(name, 11), DIM),
            f"{pad(text.duration(seconds), 7, right=True)} ",
            *text.bar(seconds / total, min(40, width - 19), text.ACCENT),
        )
        for name, seconds in known.items()
    ]


def _phase_words(phases: RestartTimings, width: int) -> list[Content]:
    known = _known_phases(phases).items()
    return flow([labelled(name, text.duration(seconds)) for name, seconds in known], width, 2)


def _known_phases(phases: RestartTimings) -> dict[str, float]:
    return {text.words(name): took for name, took in asdict(phases).items() if took is not None}
