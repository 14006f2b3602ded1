"""Keeps what the tests remember, and runs them on each block of steps."""

from dataclasses import dataclass, field

import numpy as np

from nvres_collector.analysis import balance, culprits
from nvres_collector.analysis.alignment import Block
from nvres_collector.analysis.arrays import unknown
from nvres_collector.analysis.balance import Imbalance, Unevenness
from nvres_collector.analysis.comparison import HISTORY, Aspect, Samples, compare
from nvres_collector.analysis.culprits import Blame
from nvres_collector.analysis.history import History
from nvres_collector.analysis.inbox import UNMEASURED
from nvres_collector.analysis.peers import Peers
from nvres_collector.analysis.roster import Roster
from nvres_collector.analysis.slowdown import Pace, Slowdown
from nvres_collector.analysis.standing import Standing
from nvres_collector.analysis.suspects import Suspects
from nvres_collector.analysis.window import Window

WARM_UP = 24
"""Samples at the start of a generation that say little about the job's pace."""


@dataclass
class Verdict:
    blame: Blame = field(default_factory=lambda: Blame([], []))
    imbalance: Imbalance | None = None
    unevenness: Unevenness | None = None
    slower_work: Slowdown | None = None
    slower_steps: Slowdown | None = None


class Judge:
    def __init__(self, roster: Roster) -> None:
        self.window, self.history = Window(), History()
        self.suspects: dict[Aspect, Suspects] = {}
        self.verdict = Verdict()
        self.has_units = False
        self.knows_steps = False
        self.knows_clock = True
        self.restarted = False
        self._roster = roster
        self._peers = self._everyone = Peers([0])
        self._work_pace, self._step_pace = Pace(), Pace()
        self._circumstances: object = None
        self._blamed = np.zeros(0, bool)
        self.standing = Standing(self.window, self._peers, roster)

    def begin_generation(self) -> None:
        self.restarted = self.restarted or self.window.samples > 0
        self.window.samples = 0

    def reseat(self) -> None:
        """Let what is known of each rank follow it to its present seat."""
        seats, origins = self._roster.seats, self._roster.take_origins()
        self.window.move(origins)
        self.history.move(origins)
        for suspects in self.suspects.values():
            suspects.move(origins)
        self._blamed = np.append(self._blamed, False)[origins]
        self._peers = Peers(None if s.group_refused else (s.group, s.on_gpu) for s in seats)
        self._everyone = Peers([0] * len(seats))
        self._decide()

    def observe(self, block: Block) -> None:
        samples = compare(block, self._roster, self._peers)
        self._notice_circumstances(samples)
        self.knows_steps = not np.isnan(block.wall).all()
        self.knows_clock = not (block.wall == UNMEASURED).any() or any(
            seat.on_gpu for seat in self._roster.seats
        )
        self.window.push(samples)
        ranks, has_peers = len(self._blamed), self._peers.sizes > 1
        for aspect in samples.gaps.keys() | self.suspects.keys() - {HISTORY}:
            gaps = samples.gaps.get(aspect, unknown(len(samples.step), ranks))
            self._suspects(aspect).update(gaps, self._peers, has_peers)
        own = self.history.update(samples.per_unit, self._blamed)
        if not has_peers.all() or HISTORY in self.suspects:
            gaps = np.minimum(own, own - self._everyone.others(own))
            self._suspects(HISTORY).update(gaps, self._everyone, ~has_peers)
        if not self.restarted or self.window.samples > WARM_UP:
            self._work_pace.update(samples.busy, samples.seconds_each)
            self._step_pace.update(samples.smooth_step, samples.seconds_each)
        self._decide()

    def _suspects(self, aspect: Aspect) -> Suspects:
        if aspect not in self.suspects:
            self.suspects[aspect] = Suspects(len(self._blamed))
        return self.suspects[aspect]

    def _notice_circumstances(self, samples: Samples) -> None:
        """The past is no guide to a job of another size, or one that is measured differently."""
        self.has_units, seats = samples.has_units, self._roster.seats
        measured = samples.seconds_each is not None
        circumstances = len(seats), self._roster.mostly_on_gpu, samples.has_units, measured
        if circumstances != self._circumstances:
            self._circumstances, self._work_pace, self._step_pace = circumstances, Pace(), Pace()
            self.history.forget()

    def _decide(self) -> None:
        standing = self.standing = Standing(self.window, self._peers, self._roster)
        blame = culprits.assign(self.suspects, standing, set(np.flatnonzero(self._blamed).tolist()))
        self._blamed[:] = False
        self._blamed[[culprit.column for culprit in blame.culprits]] = True
        innocent, before = ~self._blamed, self.verdict
        self.verdict = Verdict(
            blame,
            balance.find_imbalance(standing, innocent, before.imbalance is not None),
            balance.find_unevenness(standing, innocent, before.unevenness is not None),
            self._work_pace.slowdown,
            self._step_pace.slowdown,
        )
