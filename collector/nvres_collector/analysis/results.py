"""What the scorer concludes."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field

from nvres.wire.views import Finding


class RankScore(Struct, frozen=True, gc=False):
    score: float | None = None
    """Peers' typical working time ÷ this rank's, capped at 1."""
    why_unscored: str | None = None
    clock: Literal["cpu", "gpu"] | None = None
    group: str | None = None
    slowest_section: str | None = None
    """Where it loses most time to its peers."""
    wait_share: float | None = None


class SectionTime(Struct, frozen=True, gc=False):
    name: str
    kind: str
    seconds: float | None
    peer_seconds: float | None


class Scores(Struct, frozen=True):
    ranks: Mapping[int, RankScore] = field(default_factory=dict)
    """By active rank."""
    findings: tuple[Finding, ...] = ()
    """The costliest first."""
    notes: tuple[str, ...] = ()
    """What could not be judged, and why."""
    step_seconds: float | None = None
    loss: float | None = None
    bad_samples: int = 0
    dropped_steps: int = 0
