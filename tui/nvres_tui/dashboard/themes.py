"""Two themes, whose colours stay apart on a terminal that has only sixteen."""

from textual.theme import Theme

DARK = Theme(
    name="nvres-dark",
    dark=True,
    background="#101318",
    surface="#181c24",
    panel="#283246",
    foreground="#d8dee9",
    primary="#5fc9f0",
    secondary="#8b95a7",
    accent="#e0d070",
    success="#55d070",
    warning="#ffb030",
    error="#ff5555",
    variables={"faint": "#4c566a", "calm": "#2f8a48"},
)
LIGHT = Theme(
    name="nvres-light",
    dark=False,
    background="#fcfcfa",
    surface="#f0f1f2",
    panel="#d8e4f4",
    foreground="#20242c",
    primary="#0a62b0",
    secondary="#667080",
    accent="#80720a",
    success="#12802c",
    warning="#b45a00",
    error="#cc1820",
    variables={"faint": "#b8c0cc", "calm": "#5cb070"},
)
