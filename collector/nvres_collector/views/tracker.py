"""Follows a live job, for what no single moment tells: its trends and its goodput."""

from nvres_collector.control.job import Job, Presence
from nvres_collector.views.goodput import Goodput
from nvres_collector.views.history import History, finite
from nvres_collector.views.ranks import UNSCORED, rank_of

_LEAST_SECONDS_BETWEEN_SAMPLES = 0.5


class Tracker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.history = History()
        self.goodput = Goodput(job.now)
        self.goodput_share: float | None = None
        self.step: int | None = None
        self._sampled = float("-inf")
        self._generation: int | None = None
        """The last one whose first step is known."""
        self._numbers_steps = False
        self._offset = 0
        self._may_lag = False
        """The steps that heartbeats count may only have been queued for a GPU."""

    def observe(self) -> None:
        job = self._job
        if job.over:
            self._follow_steps()
        elif abs(job.now - self._sampled) >= _LEAST_SECONDS_BETWEEN_SAMPLES:
            self._sampled = job.now
            self._follow_steps()
            queued_to = (self.step or 0) if self._may_lag else 0
            step_seconds = finite(job.scores.step_seconds)
            self.goodput_share = self.goodput.share(job.now, step_seconds, queued_to)
            self._sample()

    def _sample(self) -> None:
        job, scores = self._job, self._job.scores
        members = [
            (m, rank) for m in job.state.members.values() if (rank := rank_of(m)) is not None
        ]
        scored = [scores.ranks.get(rank, UNSCORED) for _, rank in members]
        self.history.sample(
            None if job.hang else finite(scores.step_seconds),
            None if job.hang else finite(scores.loss),
            [member.initial_rank for member, _ in members],
            [rank.score for rank in scored],
            [rank.wait_share for rank in scored],
            [job.presence(member).gpu for member, _ in members],
        )

    def _follow_steps(self) -> None:
        job = self._job
        leader = self._leader()
        if leader is None or leader.pulse is None or leader.pulse.step is None:
            return
        pulse = leader.pulse
        self.step = step = leader.pulse.step
        if (step_seconds := finite(job.scores.step_seconds)) is None:
            return
        steps = pulse.timings.steps if pulse.timings else ()
        ended = leader.pulsed - (pulse.timings.age if pulse.timings else 0)
        # Resume numbers a step after it has ended, so a heartbeat may carry it off without one.
        offsets = (each.number - each.index - 1 for each in steps[::-1] if each.number is not None)
        offset = next(offsets, None)
        self._numbers_steps |= offset is not None
        if self._generation != pulse.generation:
            if not steps or (offset is None and self._numbers_steps):
                return
            self._generation, self._offset = pulse.generation, 0
            began = ended - (steps[-1].index + 1) * step_seconds
            self.goodput.resume(offset or 0, began, numbered=offset is not None)
        if offset is not None:
            self._offset = offset
        if steps:  # A first step never has a time on the GPU, so it can't tell.
            self._may_lag = steps[-1].index == 0 or any(each.gpu_wall for each in steps)
        if self._may_lag:
            self.goodput.finish(steps, self._offset, ended, step_seconds)
        else:
            self.goodput.advance(step, leader.pulsed, step_seconds)

    def _leader(self) -> Presence | None:
        """The rank that has got furthest in this generation."""
        generation, leader, furthest = self._job.state.generation, None, -1
        for presence in self._job.presences.values():
            pulse = presence.pulse
            if pulse and pulse.generation == generation and (pulse.step or 0) > furthest:
                leader, furthest = presence, pulse.step or 0
        return leader
