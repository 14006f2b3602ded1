"""Lets a collector's orders out only while no other collector can contradict them.

A collector writes each decision to the store, makes sure that there is no later claim, and only
then sends. A successor claims first, and then reads. So it knows of every order that was ever sent,
however long the old collector was paused, and no clock has to be trusted.

When the store fails, the collector asks every agent to pin itself, which is a promise not to claim.
Until all have, it sends no order and its deadlines stand still. Only a store that is full or
deleted, and has long shown no claim, lets it go on without a silent node's promise.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from nvres.wire.failover import (
    HEARTBEAT_SECONDS,
    Call,
    Claim,
    Heartbeat,
    Pin,
    PinSeen,
    StartCall,
    Store,
    StoreError,
    StoreGone,
    longest_interval,
)
from nvres.wire.nodes import NodeOrder, Outcome
from nvres.wire.operator import Verdict
from nvres.wire.restarts import Order
from nvres.wire.session import Ack, Refused, Welcome
from nvres.wire.views import Event
from nvres_collector.control.collector import Collector
from nvres_collector.control.job import Job
from nvres_collector.control.state import Action, SaveEvent, SaveSnapshot, SaveState, Send
from nvres_collector.failover.log import Batch, DecisionLog

_BINDING = (Order, NodeOrder, Welcome, Verdict)
_STORE_SECONDS = 1.0
_BYTES_PER_SECOND = 1e6
_SILENT_PULSES = 2.5
_SECONDS_BEFORE_WARNING = 5.0
_LOOKS_FOR_CLAIMS = 20
_MOST_BUSY_SECONDS = 20.0


class _Published(NamedTuple):
    is_current: bool
    problem: str = ""
    """Why nothing was written, although the store could be read."""


def _is_binding(action: Action) -> bool:
    return type(action) is Send and isinstance(action.message, _BINDING)


def _given_up(job: Job | None) -> tuple[str, ...]:
    return tuple(node.id for node in job.nodes if node.written_off) if job else ()


class Leadership:
    def __init__(
        self, core: Collector, job_key: str, claim: int, store: Store, start: StartCall
    ) -> None:
        """`core` has recovered its runs."""
        self.is_superseded = False
        """Another collector has the job, and this one is to exit."""
        self._core, self._job_key, self._claim = core, job_key, claim
        self._store, self._start, self._log = store, start, DecisionLog(store, claim)
        self._problem: str | None = None
        """Why the log is behind the decisions."""
        self._failed_at = self._now = self._beat_at = 0.0
        self._began: float | None = None
        self._unclaimed_looks = 0
        """How often in a row the store has taken no heartbeat, and has shown no claim either."""
        self._pin_version = 0
        self._warning = ""
        self._commit: Call[bool] | None = None
        self._beat: tuple[Heartbeat, Call[_Published]] | None = None
        self._tidying: Call[None] | None = None
        self._published = Heartbeat(0, given_up=_given_up(self._job))
        """The last heartbeat that is known to be in the store."""
        self._pins: dict[str, Pin] = {}
        """What each node has confirmed."""
        self._ledger: bytes | None = None
        self._unlogged: list[Event] = list(job.events) if (job := self._job) else []
        """At first, those that the last collector may have had no store for."""
        self._held: list[Action] = []

    @property
    def is_holding(self) -> bool:
        """Then nothing is sent or journalled, and control must not be ticked."""
        if self.is_superseded or self._problem is None:
            return self.is_superseded
        return self._unclaimed_looks < _LOOKS_FOR_CLAIMS and any(self._unpinned())

    def release(self, actions: list[Action]) -> list[Action]:
        """Those of control's actions that may be carried out."""
        if self._problem is None and not self.is_superseded:
            self._log_decisions(actions)
        else:
            self._unlogged += self._own_events(actions)
            if not self.is_holding and any(map(_is_binding, actions)) and any(self._unpinned()):
                self._write(None)  # It can still look for a claim.
        if self.is_superseded:
            return []
        if self.is_holding:
            return list(self._hold(actions))
        held, self._held = self._held, []
        return held + actions if held else actions

    def on_pin_seen(self, seen: PinSeen) -> None:
        if seen.pin == self._pin():
            self._pins[seen.node] = seen.pin

    def tick(self, now: float) -> list[Action]:
        """Follow it with `release`."""
        self._now, self._began = now, self._began or now
        if self._beat and self._beat[1].is_done:
            self._end_beat(*self._beat)
        elif self._beat and now - self._beat[0].time > 2 * _STORE_SECONDS:
            self._fail("it does not answer")
        if now < self._beat_at or self.is_superseded:
            return []
        self._beat_at, job = now + HEARTBEAT_SECONDS, self._job
        if self._beat is None:
            heartbeat, ledger, self._ledger = self._heartbeat(job), self._ledger, None
            self._beat = heartbeat, self._start(lambda: self._publish(heartbeat, ledger), "store")
        if job is None:
            return []
        self._warn(job)
        pin = self._pin()
        behind = (job.contact.of(node).peer for node in job.nodes if self._pins.get(node.id) != pin)
        peers = list(filter(None, behind))
        return [Send(peers, pin)] if peers else []

    def repeat_heartbeat(self, now: float) -> None:
        """For another thread, so that a collector that is merely busy is not replaced."""
        if HEARTBEAT_SECONDS < now - self._now < _MOST_BUSY_SECONDS and not self.is_superseded:
            with suppress(StoreError):
                replace(self._published, time=now).write(self._store, self._claim)

    def finish(self) -> None:
        """Once the run has ended, its log is of no more use."""
        if self._published.has_ended and not self.is_superseded:
            with suppress(StoreError, TimeoutError):
                self._start(self._log.remove_all, "store").result(5 * _STORE_SECONDS)

    @property
    def _job(self) -> Job | None:
        jobs = (run.job for run in self._core.runs.values())
        return next((job for job in jobs if job.state.ref.key == self._job_key), None)

    # Writing decisions

    def _log_decisions(self, actions: Sequence[Action]) -> None:
        saves, is_binding = [], False
        for action in actions:
            if type(action) is SaveState and action.state.ref.key == self._job_key:
                saves.append(action)
            elif type(action) is Send:
                is_binding = is_binding or _is_binding(action)
            elif type(action) is SaveSnapshot and self._is_own(action.snapshot.run):
                self._ledger = action.ledger
        if saves or is_binding:
            self._unlogged += self._own_events(actions, saves)
            self._write(SaveState(saves[-1].state) if saves[1:] else next(iter(saves), None))

    def _own_events(
        self, actions: Sequence[Action], saves: Sequence[SaveState] = ()
    ) -> list[Event]:
        ended = {save.state.run for save in saves}
        events = (action for action in actions if type(action) is SaveEvent)
        return [each.event for each in events if each.run in ended or self._is_own(each.run)]

    def _is_own(self, run: str) -> bool:
        return (job := self._job) is not None and job.state.run == run

    def _write(self, save: SaveState | None) -> bool:
        events = self._unlogged if save else []
        batch = self._log.prepare(save, events, save.state.serials.term if save else 0)
        self._commit = self._start(lambda: self._write_then_check(batch), "store")
        try:
            is_current = self._commit.result(_STORE_SECONDS + batch.size / _BYTES_PER_SECOND)
        except (StoreError, TimeoutError) as error:
            self._fail(str(error) if isinstance(error, StoreError) else "it does not answer")
            return False
        self.is_superseded |= not is_current
        if save:
            self._unlogged = []
        whole = batch.replaces_before
        if is_current and whole and (self._tidying is None or self._tidying.is_done):
            self._tidying = self._start(lambda: self._log.compact(whole), "store")
        return is_current

    def _write_then_check(self, batch: Batch) -> bool:
        self._log.write(batch)
        try:
            return Claim.newest_number(self._store) == self._claim
        except StoreGone:
            if self._unclaimed_looks < _LOOKS_FOR_CLAIMS or batch.values:
                raise
            return True

    # The heartbeat

    def _heartbeat(self, job: Job | None) -> Heartbeat:
        if job is None:
            return Heartbeat(self._now, given_up=self._published.given_up)
        most_silence = _SILENT_PULSES * max(job.contact.pace, 1.0)
        # A large job's agents take a while to find a new collector.
        finding = (
            longest_interval(job.nodes.settings) - HEARTBEAT_SECONDS if job.nodes.launcher else 0
        )
        are_all_due = self._now - (self._began or 0) >= 4 * finding
        lead: Counter[str] = Counter()
        for node in job.nodes:
            lead[node.role] += 1 if job.contact.silence(node) < most_silence else -1
        outcome = job.lifecycle.outcome
        return Heartbeat(
            self._now,
            job.state.serials.newest,
            is_outnumbered=are_all_due and (lead["active"], lead["spare"]) < (0, 0),
            given_up=_given_up(job),
            outcome=outcome and Outcome(outcome.ok, outcome.summary),
            has_ended=job.phase.is_final,
        )

    def _publish(self, heartbeat: Heartbeat, ledger: bytes | None) -> _Published:
        problem = ""
        try:
            heartbeat.write(self._store, self._claim)
            if ledger:
                self._log.write_ledger(ledger)
        except StoreError as error:
            problem = str(error)
        try:
            return _Published(Claim.newest_number(self._store) == self._claim, problem)
        except StoreGone as error:
            return _Published(True, str(error))

    def _end_beat(self, heartbeat: Heartbeat, call: Call[_Published]) -> None:
        self._beat, looks = None, self._unclaimed_looks + 1
        try:
            is_current, problem = call.result()
        except StoreError as error:
            self._fail(str(error))
            return
        self.is_superseded |= not is_current
        if problem:
            self._fail(problem)
            self._unclaimed_looks = looks
            return
        self._published, self._unclaimed_looks = heartbeat, 0
        if self._problem and is_current and (not self._commit or self._commit.is_done):
            job = self._job
            if self._write(SaveState(job.state) if job else None):
                self._problem, self._pin_version = None, self._pin_version + 1

    # Without the store

    def _fail(self, problem: str) -> None:
        if self._problem is None:
            self._pin_version, self._failed_at = self._pin_version + 1, self._now
        self._problem, self._unclaimed_looks = problem, 0

    def _pin(self) -> Pin:
        job, is_on = self._job, self._problem is not None
        term = job.state.serials.term if job else 0
        return Pin(self._claim, (term, self._pin_version), is_on)

    def _unpinned(self) -> Iterable[str]:
        """The hosts that may yet claim. A node that reads that it was given up does not."""
        job, pin, given_up = self._job, self._pin(), set(self._published.given_up)
        nodes = job.nodes if job else ()
        return (n.host for n in nodes if n.id not in given_up and self._pins.get(n.id) != pin)

    def _hold(self, actions: Iterable[Action]) -> Iterable[Action]:
        """Orders and acknowledgements are dropped, since whoever lacks them gets them again."""
        for action in actions:
            if type(action) is SaveState:
                others = (a for a in self._held if getattr(a, "state", None) is not action.state)
                self._held = [*others, SaveState(action.state, number=action.number)]
            elif type(action) is SaveEvent:
                self._held.append(action)
            elif type(action) is Send and isinstance(action.message, Verdict):
                yield Send(action.peers, Refused(self._why_holding(), retry=True))
            elif not (type(action) is Send and isinstance(action.message, (*_BINDING, Ack))):
                yield action

    def _why_holding(self) -> str:
        return (
            f"the collector cannot write to the job's store ({self._problem}) and does not hear "
            f"{next(iter(self._unpinned()), 'all nodes')}, so it gives no order until one of the "
            "two is back: the other nodes may have started a collector of their own"
        )

    def _warn(self, job: Job) -> None:
        if self._problem is None:
            warning, text = "", "the job's store is back, and the collector can move again"
        elif self._now - self._failed_at < _SECONDS_BEFORE_WARNING:
            return
        elif self.is_holding:
            warning, text = "holding", self._why_holding()
        else:
            warning = "pinned"
            text = (
                f"the collector cannot write to the job's store ({self._problem}); until it can, "
                "its node is a single point of failure"
            )
        if warning != self._warning and not job.phase.is_final:
            self._warning = warning
            with job.decision:
                job.record("job", text)
                job.state.timeline.say(text, job.now)
