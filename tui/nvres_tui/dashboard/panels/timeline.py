"""The timeline, newest first, and the detail of one event."""

from msgspec.structs import asdict, replace
from textual.message import Message

from nvres.wire.operator import EventDetail, Frame, Wanted
from nvres.wire.text import name_ranks
from nvres.wire.views import Event, Phases, Restart
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.charts import bar
from nvres_tui.dashboard.drawing.spans import Line, Span, fit, flow, labelled, pad, paragraph, toned
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.situation import Situation
from nvres_tui.output import HOW_RESTARTED, measured_until

_ROOM_FOR_BARS = 20
_TONES = {
    "restart": "warn strong",
    "resumed": "good",
    "lost": "bad",
    "cleared": "good",
    "health": "warn",
    "finding": "warn",
    "order": "accent",
}


class TimelinePanel(Panel):
    class Picked(Message):
        """An event was clicked, perhaps under the table, where there is no room for its detail."""

    def __init__(self, situation: Situation) -> None:
        super().__init__(situation, "timeline")
        self.has_cursor = False
        self._events: tuple[Event, ...] = ()
        self._chosen: int | None = None
        """An event's number. With none, the cursor follows the newest."""

    def add_wants(self, wanted: Wanted) -> Wanted:
        chosen = self._events[self._index()].number if self._events and self.has_cursor else None
        return replace(wanted, events=True, event=chosen)

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.events is not None:
            self._events = frame.events[::-1]

    def move(self, lines: int) -> None:
        if self.has_cursor:
            self._choose(self._index() + lines)

    def clicked(self, x: int, y: int, twice: bool) -> None:
        if self.top + y < len(self._events):
            self._choose(self.top + y)
            self.post_message(self.Picked())

    def draw(self, width: int, height: int) -> list[Line]:
        events = self._events
        older = bool(events) and events[-1].number > 1
        self.set_title("Timeline · newest first" + " · `nvres events` has older ones" * older)
        index = self._index() if self.has_cursor else 0
        self.top = max(min(self.top, index, len(events) - height), index - height + 1, 0)
        return [
            _line(event, width, self.has_cursor and n == index)
            for n, event in enumerate(events[self.top : self.top + height], self.top)
        ] or [[Span(" Nothing has happened yet.", "dim")]]

    def _index(self) -> int:
        return next((n for n, event in enumerate(self._events) if event.number == self._chosen), 0)

    def _choose(self, index: int) -> None:
        index = min(index, len(self._events) - 1)
        self._chosen = self._events[index].number if index > 0 else None
        self.moved()


class EventPanel(Panel):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation, "event")
        self._detail: EventDetail | None = None

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.event and self._detail and frame.event.event != self._detail.event:
            self.top = 0
        self._detail = frame.event

    def write(self, width: int) -> list[Line]:
        if self._detail is None:
            self.set_title("Event")
            return []
        event, restart = self._detail.event, self._detail.restart
        self.set_title(f"{figures.date_and_time(event.time)} · generation {event.generation}")
        lines = paragraph(event.text, width, "strong")
        if restart:
            phases = phase_lines if self.size.height >= _ROOM_FOR_BARS else _phase_words
            lines += [*_restart(restart, event.text, width), *phases(restart.phases, width)]
        if text := (restart and restart.traceback) or event.detail:
            lines += [[], *self.stack_lines(text, width)]
        return lines


def phase_lines(phases: Phases, width: int) -> list[Line]:
    seconds = _known(phases)
    total = sum(seconds.values()) or 1
    return [
        [
            Span(pad(name, 11), "dim"),
            Span(f"{pad(figures.duration(took), 7, right=True)} "),
            *bar(took / total, min(40, width - 19), "accent"),
        ]
        for name, took in seconds.items()
    ]


def _phase_words(phases: Phases, width: int) -> list[Line]:
    words = [labelled(name, figures.duration(took), "") for name, took in _known(phases).items()]
    return flow(words, width, gap=2)


def _known(phases: Phases) -> dict[str, float]:
    return {name.replace("_", " "): s for name, s in asdict(phases).items() if s is not None}


def _restart(restart: Restart, told: str, width: int) -> list[Line]:
    hosts = ", ".join(restart.hosts[:3]) + ("…" if len(restart.hosts) > 3 else "")
    took = f"{figures.duration(restart.seconds)} {measured_until(restart)}"
    is_done = restart.state == "done"
    facts = {
        "cause": restart.cause,
        "on": name_ranks(restart.ranks) if restart.ranks else None,
        "host": hosts,
        "asked by": restart.asked_by,
        "at step": None if restart.step is None else str(restart.step),
        "steps lost": _steps_lost(restart),
        "restarted": HOW_RESTARTED[restart.how],
        "took": took if is_done else None,
        "state": None if is_done else restart.state,
    }
    lines = flow([labelled(name, text, "") for name, text in facts.items() if text], width)
    return lines + (paragraph(restart.detail, width) if restart.detail not in told else [])


def _steps_lost(restart: Restart) -> str | None:
    if restart.steps_lost is None:
        return None
    return f"{'at least ' * restart.steps_lost_is_lower_bound}{restart.steps_lost:,}"


def _line(event: Event, width: int, chosen: bool) -> Line:
    line = [
        Span("▶" if chosen else " ", "accent"),
        Span(f"{figures.time_of_day(event.time)}  ", "dim"),
        Span(pad(event.kind, 9), _TONES.get(event.kind, "dim")),
        Span(event.text),
    ]
    return toned(fit(line, width), "cursor") if chosen else line
