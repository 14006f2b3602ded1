"""What an agent does about a collector that does not answer: follow a successor, or start one.

The collector's side is `nvres_collector.failover.leadership`.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from nvres.wire.failover import (
    HEARTBEAT_SECONDS,
    Call,
    Claim,
    Heartbeat,
    Pin,
    StartCall,
    Store,
    StoreError,
    own_interval,
)
from nvres.wire.nodes import NodeHello

_MISSED_HEARTBEATS = 3
"""In a row. Looks are counted and not seconds, so that a node that was suspended claims nothing."""
_DOUBTS_BY_WINS = (1, 8, 64, 512)
"""How many looks must find the collector outnumbered, by how often this node has won lately. Where
every part of a split job is outnumbered, they must not take turns for ever."""
_SECONDS_TO_START = 60.0
_SECONDS_TO_FORGET_CLAIMS = 300.0


@dataclass(frozen=True)
class Following:
    """The part that the launcher keeps for the next agent."""

    claim: Claim = Claim(1)  # noqa: RUF009
    pin: Pin | None = None


class Host(Protocol):
    """What is done about a claim on this node."""

    def reserve_address(self) -> str | None:
        """Listens for a collector that may start here. None if that is impossible."""

    def settle(self, claim: Claim, *, has_won: bool) -> None:
        """Starts the collector at the reserved address, or else lets the address go."""

    def follow(self, claim: Claim) -> None:
        """Connects to that collector."""


class Succession:
    def __init__(
        self, hello: NodeHello, following: Following, store: Store, start: StartCall, host: Host
    ) -> None:
        assert hello.launcher
        self.following = following
        self.heartbeat: Heartbeat | None = None
        """The last that was read, for as long as the collector does not answer."""
        self._node, self._store, self._start, self._host = hello.node, store, start, host
        self._interval = own_interval(hello.launcher)
        self._look: Call[tuple[Claim, Heartbeat | None]] | None = None
        self._attempt: tuple[Claim, Call[bool]] | None = None
        self._look_at = self._starting_until = 0.0
        self._given_up: tuple[str, ...] = ()
        """As of this node's last claim."""
        self._missed = self._doubts = 0
        self._is_beating = False
        self._may_have_claimed = False
        """An attempt has failed without an answer, and the store has not been read since."""
        self._won_at: list[float] = []

    @property
    def is_claiming(self) -> bool:
        return self._attempt is not None or self._may_have_claimed

    @property
    def is_given_up(self) -> bool:
        return self.heartbeat is not None and self._node in self.heartbeat.given_up

    @property
    def job_goes_on(self) -> bool:
        """The collector lives, although this node cannot reach it."""
        return self._is_beating and self._missed <= _MISSED_HEARTBEATS

    def accept(self, pin: Pin) -> bool:
        """Whether to confirm it. The launcher must be told first."""
        last = self.following.pin
        if self.is_claiming or pin.claim != self.following.claim.number:
            return False
        self._starting_until = 0  # Each collector begins by sending one.
        if last is None or pin.version > last.version:
            self.following = replace(self.following, pin=pin)
        return self.following.pin == pin

    def advance(self, now: float, seconds_unanswered: float, *, may_claim: bool) -> None:
        if self._attempt:
            if self._attempt[1].is_done:
                self._end_attempt(*self._attempt, now)
        elif seconds_unanswered < HEARTBEAT_SECONDS and not self._may_have_claimed:
            self._look = None
            self._forget_heartbeat()
        elif self._look is None and now >= self._look_at:
            self._look_at, must_probe = now + self._interval, may_claim and self._missed > 0
            self._look = self._start(lambda: self._read(now, must_probe), "store")
        if self._look and self._look.is_done:
            look, self._look = self._look, None
            try:
                self._note(*look.result())
            except StoreError:
                self._forget_heartbeat()
            if may_claim and self._is_time_to_claim(now):
                self._begin_attempt()

    def _read(self, now: float, must_probe: bool) -> tuple[Claim, Heartbeat | None]:
        store, claim = self._store, Claim.newest(self._store)
        if now < self._starting_until and claim == self.following.claim:
            # For the collector that this node has started, whose imports may take any time.
            Heartbeat(now, given_up=self._given_up).write(store, claim.number)
        elif must_probe:  # On a full disk, a living collector's heartbeat stands still too.
            store.put("probe", b"?")
        return claim, Heartbeat.read(store, claim.number)

    def _note(self, claim: Claim, heartbeat: Heartbeat | None) -> None:
        self._may_have_claimed = False
        if claim.number > self.following.claim.number:
            self._follow(claim)
        else:
            self._missed = self._missed + 1 if heartbeat == self.heartbeat else 0
            self._doubts = self._doubts + 1 if heartbeat and heartbeat.is_outnumbered else 0
            self._is_beating |= self.heartbeat is not None and not self._missed
        self.heartbeat = heartbeat

    def _is_time_to_claim(self, now: float) -> bool:
        pin, heartbeat = self.following.pin, self.heartbeat
        if (pin and pin.is_on) or self.is_given_up or (heartbeat and heartbeat.has_ended):
            return False
        wins = sum(now - at < _SECONDS_TO_FORGET_CLAIMS for at in self._won_at)
        return self._missed >= _MISSED_HEARTBEATS or self._doubts >= _DOUBTS_BY_WINS[min(wins, 3)]

    def _begin_attempt(self) -> None:
        if address := self._host.reserve_address():
            self._given_up = self.heartbeat.given_up if self.heartbeat else ()
            claim = Claim(self.following.claim.number + 1, address)
            self._attempt = claim, self._start(lambda: claim.make(self._store), "store")

    def _end_attempt(self, claim: Claim, call: Call[bool], now: float) -> None:
        self._attempt, self._look_at, has_won = None, now, False
        try:
            has_won = call.result()
        except StoreError:  # If it was made after all, it gets no heartbeat, and is passed over.
            self._may_have_claimed = True
        self._host.settle(claim, has_won=has_won)
        if has_won:
            self._follow(claim)
            self._won_at.append(now)
            self._starting_until = now + _SECONDS_TO_START

    def _follow(self, claim: Claim) -> None:
        self.following, self._starting_until = Following(claim), 0
        self._forget_heartbeat()
        self._host.follow(claim)

    def _forget_heartbeat(self) -> None:
        self.heartbeat, self._is_beating = None, False
        self._missed = self._doubts = 0
