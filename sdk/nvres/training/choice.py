"""Decides whose memory the ranks go on from. Every rank works this out from the same offers."""

from collections.abc import Iterable, Sequence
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


@dataclass(frozen=True)
class Route:
    """A rank's part in passing the state on."""

    source: int | None
    """None if it has the state already."""
    targets: tuple[int, ...] = ()
    """In the order of sending."""


def plan(holders: Iterable[int], needy: Iterable[int]) -> dict[int, Route]:
    """The route of each rank that takes part. The first holders are the first to be used.

    In each round, every rank that has the state by then sends it to one that lacks it.
    """
    have, waiting = list(holders), sorted(needy)
    assert have
    sources: dict[int, int] = {}
    targets: dict[int, list[int]] = {}
    while waiting:
        served, waiting = waiting[: len(have)], waiting[len(have) :]
        for sender, receiver in zip(have, served, strict=False):
            sources[receiver] = sender
            targets.setdefault(sender, []).append(receiver)
        have += served
    return {
        rank: Route(sources.get(rank), tuple(targets.get(rank, ())))
        for rank in sources.keys() | targets.keys()
    }
