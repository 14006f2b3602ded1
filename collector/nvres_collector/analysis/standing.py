"""Where each rank's usual step goes, beside its peers'. Each figure is worked out when needed."""

from functools import cached_property

import numpy as np

from nvres.wire.telemetry import SectionKind
from nvres_collector.analysis.arrays import Floats, Ints, usual, zeroed
from nvres_collector.analysis.peers import Peers
from nvres_collector.analysis.roster import Roster
from nvres_collector.analysis.window import Window


class Standing:
    def __init__(self, window: Window, peers: Peers, roster: Roster) -> None:
        self.window, self.peers, self.seats = window, peers, list(roster.seats)
        sampled = window.sections.shape[1] - 2
        self.names = list(roster.sections)[:sampled]
        self.kinds = roster.kinds[:sampled]
        self.has_waits = "wait" in self.kinds

    @cached_property
    def own(self) -> Floats:
        """Seconds a step, by section and rank. A section counts as 0 on steps that lack it."""
        sections = self.window.sections
        missing = np.isnan(sections)
        skipped = missing & ~missing.all(1, keepdims=True) & ~missing.all(0)
        return usual(np.where(skipped, np.float32(0), sections))

    @cached_property
    def theirs(self) -> Floats:
        return self.peers.others(self.own)

    @cached_property
    def working(self) -> Floats:
        return usual(self.window.working)

    @cached_property
    def peer_working(self) -> Floats:
        return self.peers.others(self.working)

    def places(self, *kinds: SectionKind) -> Ints:
        return np.flatnonzero([kind in kinds for kind in self.kinds])

    def total(self, kind: SectionKind, seconds: Floats) -> Floats:
        """Of the sections of a kind, from `own` or `theirs`."""
        total: Floats = zeroed(seconds[self.places(kind)]).sum(0)
        return total

    def worst_section(self, column: int, kind: SectionKind) -> int | None:
        """Where the rank loses most to its peers."""
        places = self.places(kind)
        losses = self.own[places, column] - self.theirs[places, column]
        return None if np.isnan(losses).all() else int(places[np.nanargmax(losses)])
