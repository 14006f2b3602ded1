"""Everything a key can do. This one list makes the bindings, the key bar and the help."""

from dataclasses import dataclass
from typing import Literal

from textual.binding import Binding, BindingType

from nvres_tui.dashboard.drawing.page import FAR
from nvres_tui.dashboard.situation import Situation

View = Literal["ranks", "heat", "findings", "stacks", "timeline", "rank"]
TABS: dict[View, str] = {
    "ranks": "Ranks",
    "heat": "Heat map",
    "findings": "Findings",
    "stacks": "Stacks",
    "timeline": "Timeline",
}


@dataclass(frozen=True)
class Action:
    shown: str
    """Its keys, as people write them."""
    calls: dict[str, str]
    """For each key or comma-separated keys, the action of the job screen that it runs."""
    help: str
    label: str | None = None
    """For the key bar."""
    views: tuple[View, ...] = ()
    """Where it applies; none means everywhere."""
    needs: Literal["live", "replay", "control"] | None = None

    def offered(self, situation: Situation) -> bool:
        """Whether this dashboard has it at all."""
        if self.needs == "control":
            return not situation.read_only
        return self.needs in (None, "replay" if situation.playback else "live")

    def applies(self, view: View, situation: Situation) -> bool:
        return self.offered(situation) and (not self.views or view in self.views)


_TABLE: tuple[View, ...] = ("ranks",)

ACTIONS = (
    Action(
        "1-5",
        {str(n): f"show('{view}')" for n, view in enumerate(TABS, 1)},
        "Show that view",
    ),
    Action("Tab", {"tab": "next_view(1)", "shift+tab": "next_view(-1)"}, "The next view"),
    Action("↑ ↓ k j", {"up,k": "move(-1)", "down,j": "move(1)"}, "Move, or scroll"),
    Action(
        "← → h l",
        {"left,h": "sideways(-1)", "right,l": "sideways(1)"},
        "Walk the heat map",
        views=("heat",),
    ),
    Action("PgUp PgDn", {"pageup": "page(-1)", "pagedown": "page(1)"}, "A page at a time"),
    Action("Home End", {"home,g": f"move({-FAR})", "end,G": f"move({FAR})"}, "To either end"),
    Action("R", {"R": "restart"}, "Restart; it asks first", "restart", needs="control"),
    Action("Space", {"space": "play"}, "Play or pause the replay", "play", needs="replay"),
    Action(
        "[ ]",
        {"left_square_bracket": "wind(-10)", "right_square_bracket": "wind(10)"},
        "Back or on by 10 s",
        "seek",
        needs="replay",
    ),
    Action(
        "{ }",
        {"left_curly_bracket": "leap(-0.1)", "right_curly_bracket": "leap(0.1)"},
        "A tenth back or on",
        needs="replay",
    ),
    Action(
        "- +",
        {"minus": "speed(0.5)", "plus,equals_sign": "speed(2)"},
        "Play slower or faster",
        "speed",
        needs="replay",
    ),
    Action(
        "Enter",
        {"enter": "open"},
        "On a rank: its detail",
        "open",
        views=("ranks", "heat", "findings"),
    ),
    Action(
        "Enter",
        {"enter": "unfold"},
        "On a stack: unfold it",
        "unfold",
        ("stacks", "rank", "timeline"),
    ),
    Action(
        "J K",
        {"J": "scroll_detail(1)", "K": "scroll_detail(-1)"},
        "Scroll an event's detail",
        "scroll detail",
        ("timeline",),
    ),
    Action("Esc", {"escape": "back"}, "Back from a rank's detail", "back", ("rank",)),
    Action("Esc", {"escape": "reset"}, "To all ranks, worst first", views=tuple(TABS)),
    Action("/", {"slash": "filter"}, "Filter: 7, 8-15, a host…", "filter", _TABLE),
    Action("s", {"s": "sort"}, "On the table: next order", "sort", _TABLE),
    Action("S", {"S": "reverse"}, "Reverse the order", views=_TABLE),
    Action("p", {"p": "problems"}, "Only ranks with a problem", "problems", _TABLE),
    Action("Space", {"space": "pause"}, "Hold the table still", "hold", _TABLE, "live"),
    Action("b", {"b": "regroup"}, "Map by host or peer group", "by host/group", ("heat",)),
    Action("w", {"w": "worst"}, "To the map's worst cell", "worst", ("heat",)),
    Action(
        "s", {"s": "stacks"}, "On a rank or stacks: ask", "get stack", ("stacks", "rank"), "live"
    ),
    Action("o", {"o": "app.pick_job"}, "Another job", needs="live"),
    Action("t", {"t": "app.switch_theme"}, "Light or dark"),
    Action("?", {"question_mark": "help"}, "This help", "help"),
    Action("q", {"q": "app.quit"}, "Quit; only a demo job ends", "quit"),
)


def bindings() -> list[BindingType]:
    """With priority, so that keys typed ahead reach the dialog that an earlier key opened."""
    return [
        Binding(keys, f"press({index}, {call!r})", priority=True)
        for index, action in enumerate(ACTIONS)
        for keys, call in action.calls.items()
    ]
