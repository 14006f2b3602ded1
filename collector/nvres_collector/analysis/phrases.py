"""Numbers and names in words."""

from collections.abc import Sequence

from nvres.wire.text import clip, plain

_NAME_CHARS = 60


def percent(share: float) -> str:
    return f"{share:.0%}"


def slower(share: float) -> str:
    return f"{percent(share)} slower" if share < 0.995 else f"{1 + share:.1f}× as slow"


def name(text: str | None) -> str:
    return "(unnamed)" if text is None else plain(clip(text, _NAME_CHARS))


def listing(items: Sequence[str], most: int = 4) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest} more" if rest > 0 else "")
