"""What a detector is given."""

from dataclasses import dataclass

from nvres_collector.control.status import Hang, RankStatus


@dataclass(frozen=True)
class Evidence:
    ranks: tuple[RankStatus, ...] = ()
    hang: Hang | None = None
