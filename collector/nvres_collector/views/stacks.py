"""Identical stacks, grouped."""

from collections import defaultdict

from nvres.wire.views import StackGroup
from nvres_collector.control.job import Job


def group_stacks(job: Job, initial_rank: int | None = None) -> tuple[StackGroup, ...]:
    """A hang's culprits come first, then the smallest groups, then ranks that gave no answer."""
    culprits = job.hang.culprits if job.hang else frozenset()
    ranks: dict[str | None, list[int]] = defaultdict(list)
    guilty: set[str | None] = set()
    for member in job.live():
        if member.active_rank is not None and initial_rank in (None, member.initial_rank):
            text = job.presence(member).stack
            ranks[text].append(member.active_rank)
            if member.initial_rank in culprits:
                guilty.add(text)
    order = sorted(
        ranks, key=lambda text: (text not in guilty, text is None, len(ranks[text]), ranks[text])
    )
    return tuple(StackGroup(ranks=tuple(sorted(ranks[text])), text=text) for text in order)
