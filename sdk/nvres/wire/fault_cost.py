"""How many steps a fault would cost a job now."""

from nvres.wire.base import Count, Line, Symptom


class FaultCost(Symptom, frozen=True):
    """The active rank 0 sends this. Each figure is the most completed steps that would be lost."""

    rank: Count = 0
    """If one rank is killed."""
    all_ranks: Count = 0
    host: Count | None = None
    """If one host is lost. None in a job on one host."""
    snapshot_every: Count | None = None
    """The steps between snapshots. None while none are taken, and the figures then grow."""
    why: Line = ""
    """Why any figure is above 1, and what would change that."""


def in_words(rank: int, all_ranks: int, host: int | None) -> str:
    """As in "a killed rank costs up to 1 step, and a lost host up to 12"."""
    figures = [("a killed rank", rank)]
    figures += [("a restart of all processes", all_ranks)] if all_ranks != rank else []
    figures += [("a lost host", host)] if host not in (None, rank) else []
    first = "a fault" if len(figures) == 1 else figures[0][0]
    words = (
        f"{first} costs up to {rank:,} step{'s' * (rank != 1)}"
        if rank
        else f"{first} costs no step"
    )
    rest = [f"{fault} up to {steps:,}" for fault, steps in figures[1:]]
    return ", ".join([words, *rest[:-1], *(f"and {last}" for last in rest[-1:])])
