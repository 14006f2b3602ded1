"""Decides whose memory the ranks go on from. Every rank works this out from the same offers."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Age:
    """A later generation wins even with fewer steps: it went back to a checkpoint."""

    generation: int
    step: int
    epoch: int


@dataclass(frozen=True)
class Offer:
    age: Age | None = None
    """None if the rank has no state."""
    in_place: bool = False
    """It has the rank and the world size that it had then, so its shards are still its own."""


@dataclass(frozen=True)
class Choice:
    age: Age
    donor: int
    needy: frozenset[int]


def choose(offers: Sequence[Offer], *, sharded: bool) -> Choice | None:
    """None if memory can't supply the whole state."""
    newest = max((offer.age for offer in offers if offer.age), default=None)
    if newest is None:
        return None
    needy = frozenset(rank for rank, offer in enumerate(offers) if offer.age != newest)
    if sharded and (needy or not all(offer.in_place for offer in offers)):
        return None
    donor = next(rank for rank in range(len(offers)) if rank not in needy)
    return Choice(newest, donor, needy)
