"""Everything that a key can do. This one list makes the bindings, the footer, the help and the
command palette, and says what a read-only dashboard or a replay leaves out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer
from textual.widgets._footer import FooterKey

from nvres_tui.dashboard.feed import ScreenState
from nvres_tui.dashboard.text import BLANK, BOLD, DIM, HEADING, fit, flow, line, pad, paragraph
from nvres_tui.dashboard.widgets import TO_THE_END, TextView

View = Literal["ranks", "heat", "findings", "stacks", "timeline", "logs", "rank"]
TABS: dict[View, str] = {
    "ranks": "Ranks",
    "heat": "Heat map",
    "findings": "Findings",
    "stacks": "Stacks",
    "timeline": "Timeline",
    "logs": "Logs",
}


@dataclass(frozen=True)
class Action:
    keys: str
    """As people write them."""
    calls: dict[str, str]
    """The Textual action that each key runs. `JobScreen.action_perform` has the namespaces."""
    help: str | None
    footer: str = ""
    views: tuple[View, ...] = ()
    """Where it applies. Empty means everywhere."""
    needs: Literal["live", "replay", "control", "restart"] | None = None
    """`control` is the right to give orders. `restart` also needs a job that can restart now."""
    names: tuple[str, ...] = ()
    """What the palette lists for each of several calls. A single call is listed by its `help`."""

    def is_offered(self, state: ScreenState) -> bool:
        """Whether this dashboard has the action at all."""
        if self.needs in ("control", "restart"):
            return not state.read_only
        return self.needs in (None, "replay" if state.playback else "live")

    def applies(self, view: View, state: ScreenState) -> bool:
        is_off = self.needs == "restart" and state.why_no_restart
        return self.is_offered(state) and not is_off and (not self.views or view in self.views)

    @property
    def commands(self) -> Iterable[tuple[str, str]]:
        names = [self.help] if self.help and len(self.calls) == 1 else self.names
        return zip(names, self.calls.values(), strict=False)


# Where several actions have the same key, the first one that applies runs.
# fmt: off
ACTIONS = (
    Action("1-6", {str(n): f"show('{view}')" for n, view in enumerate(TABS, 1)}, "Show that view",
           names=tuple(f"Show the {name.lower()}" for name in TABS.values())),
    Action("Tab", {"tab": "next_view(1)", "shift+tab": "next_view(-1)"}, "The next view"),
    Action("↑ ↓ k j", {"up,k": "panel.move(-1)", "down,j": "panel.move(1)"}, "Move, or scroll"),
    Action("← → h l", {"left,h": "heat.sideways(-1)", "right,l": "heat.sideways(1)"},
           "Walk the heat map", views=("heat",)),
    Action("← →", {"left": "panel.sideways(-1)", "right": "panel.sideways(1)"},
           "Another rank's logs", "other rank", ("logs",)),
    Action("PgUp PgDn", {"pageup": "panel.page(-1)", "pagedown": "panel.page(1)"},
           "A page at a time"),
    Action("Home End",
           {"home,g": f"panel.move({-TO_THE_END})", "end,G": f"panel.move({TO_THE_END})"},
           "To either end"),

    Action("R", {"R": "restart"}, "Restart; it asks first", "restart", needs="restart"),
    Action("R", {"R": "explain_no_restart"}, None, "restart (off)", needs="control"),
    Action("R", {"R": "explain_no_restart"}, None),
    Action("P", {"P": "profile"}, "Profile; it asks first", needs="control"),
    Action("P", {"P": "explain_no_profile"}, None),

    Action("Space", {"space": "replay.play"}, "Play or pause the replay", "play", needs="replay"),
    Action("[ ]", {"[": "replay.wind(-10)", "]": "replay.wind(10)"}, "Back or on by 10 s", "seek",
           needs="replay", names=("Back by 10 s", "On by 10 s")),
    Action("{ }", {"{": "replay.leap(-0.1)", "}": "replay.leap(0.1)"}, "A tenth back or on",
           needs="replay", names=("Back by a tenth", "On by a tenth")),
    Action("- +", {"-": "replay.speed(0.5)", "+,=": "replay.speed(2)"}, "Play slower or faster",
           "speed", needs="replay", names=("Play slower", "Play faster")),

    Action("Enter", {"enter": "open"}, "Open the selected rank", "open",
           ("ranks", "heat", "findings")),
    Action("Enter", {"enter": "detail.unfold"}, "Unfold or fold a stack", "unfold",
           ("stacks", "rank", "timeline")),
    Action("J K", {"J": "detail.page(0.5)", "K": "detail.page(-0.5)"}, "Scroll an event's detail",
           "scroll detail", ("timeline",)),
    Action("Esc", {"escape": "back"}, "Back from a rank's detail", "back", ("rank",)),
    Action("Esc", {"escape": "reset"}, "To all ranks, worst first", views=tuple(TABS)),

    Action("/", {"/": "filter"}, "Filter: 7, 8-15, a host…", "filter", ("ranks",)),
    Action("s", {"s": "table.sort"}, "Sort by the next column", "sort", ("ranks",)),
    Action("S", {"S": "table.reverse"}, "Reverse the order", views=("ranks",)),
    Action("p", {"p": "table.problems"}, "Only ranks with a problem", "problems", ("ranks",)),
    Action("Space", {"space": "hold"}, "Hold the table still", "hold", ("ranks",), "live"),
    Action("b", {"b": "heat.regroup"}, "Map by host or peer group", "by host/group", ("heat",)),
    Action("w", {"w": "heat.select(None)"}, "To the map's worst cell", "worst", ("heat",)),
    Action("s", {"s": "ask_for_stacks"}, "Ask for fresh stacks", "get stack", ("stacks", "rank"),
           "live"),

    Action("o", {"o": "app.pick_job"}, "Open another job", needs="live"),
    Action("t", {"t": "app.switch_theme"}, "Light or dark theme"),
    Action(": Ctrl+P", {":": "palette", "ctrl+p": "palette"}, "Find a command by name"),
    Action("?", {"?": "help"}, "Help", "help"),
    Action("q", {"q": "app.quit"}, "Quit; only a demo job ends", "quit"),
)
# fmt: on


def perform(index: int, call: str) -> str:
    """The screen's action for one call of `ACTIONS[index]`. It runs only where that applies."""
    return f"perform({index}, {call!r})"


def bindings() -> list[Binding]:
    """They have priority, so that keys typed ahead reach the dialog that an earlier key opened."""
    return [
        Binding(keys, perform(index, call), action.footer, n == 0, action.keys, priority=True)
        for index, action in enumerate(ACTIONS)
        for n, (keys, call) in enumerate(action.calls.items())
    ]


class KeyFooter(Footer):
    """Shows the bindings that apply and fit, with the last two, help and quit, on the right.

    `Footer` mounts its keys anew at each change, which would double the cost of switching views.
    """

    def compose(self) -> ComposeResult:
        self._keys = [
            FooterKey(each.key, each.key_display or "", each.description, each.action)
            for each in Binding.make_bindings(bindings())
            if each.show
        ]
        yield Horizontal(*self._keys[:-2])
        yield from self._keys[-2:]

    def bindings_changed(self, screen: Screen[Any]) -> None:
        active = {each.binding.action for each in screen.active_bindings.values()}
        room = self.app.size.width + 1  # The space after the last key on the left may be cut.
        for key in self._keys[-2:] + self._keys[:-2]:
            width = len(f" {key.key_display} {key.description} ")
            key.display = key.action in active and width <= room
            room -= width * key.display


_KEY_WIDTH, _ENTRY_WIDTH = 10, 36
_MEANINGS = {
    "score": "Peers' working time ÷ this rank's; 0.50 is twice as slow.",
    "slowest": "The section in which it loses most time to its peers.",
    "wait": "The share of a step spent waiting. A culprit waits least.",
    "goodput": "The share of wall time spent on steps that were kept.",
    "–": "Unknown, which is not the same as healthy.",
}


class HelpDialog(ModalScreen[None], inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,?,q,enter", "dismiss", priority=True),
        Binding("down,j,pagedown", "move(5)", priority=True),
        Binding("up,k,pageup", "move(-5)", priority=True),
    ]

    def __init__(self, state: ScreenState) -> None:
        super().__init__()
        self._state = state
        self._box = VerticalScroll(TextView(self._write), classes="dialog", can_focus=False)
        self._box.border_title = "Help · Esc closes"

    def compose(self) -> ComposeResult:
        yield self._box

    def action_move(self, lines: int) -> None:
        self._box.scroll_relative(y=lines)

    def on_click(self) -> None:
        self.dismiss()

    def _write(self, width: int) -> list[Content]:
        entries = [
            fit(line((pad(action.keys, _KEY_WIDTH), HEADING), action.help), _ENTRY_WIDTH)
            for action in ACTIONS
            if action.help and action.is_offered(self._state)
        ]
        lines = [*flow(entries, width, gap=1), BLANK]
        for word, meaning in _MEANINGS.items():
            lines += paragraph(meaning, width, lead=(pad(word, _KEY_WIDTH), BOLD))
        if why := self._state.read_only:
            lines += paragraph(f"Restarts are off: {why}.", width, DIM)
        return lines
