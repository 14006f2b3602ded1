"""The output of this host's ranks, living and ended, as the agent reads it."""

import os
import time
from collections.abc import Mapping
from signal import SIGKILL, SIGTERM

from msgspec.structs import replace

from nvres.link.output import Ring
from nvres.wire import limits, logs
from nvres.wire.logs import Cursor, GetLogs, Piece
from nvres.wire.nodes import Exited, NodeOrder, Watch
from nvres.wire.text import clip, name_ranks, size

_COPIER_SECONDS = 0.25
"""How long a death's report may wait for the last lines, if their destination is slow."""
_LOOK_SECONDS, _REPEAT_SECONDS = 2.0, 60.0
"""How often it looks for lost output, and how soon after telling of some."""
_COPIER_DIED = "nvres's process that passed on its output died, so its writes failed"
_AS_ASKED = (None, -SIGTERM, 128 + SIGTERM)


class HostOutput:
    """`nvres-run` holds its workers' rings, which so outlast an agent. Others hold their own."""

    def __init__(self, launcher_pid: int | None) -> None:
        self._launcher_pid = launcher_pid
        self._rings: dict[int, Ring] = {}
        """By incarnation, the oldest first."""
        self._followed: set[int] = set()
        self._most_at_once = 0
        self._sought: set[int] = set()
        self._told: dict[int, int] = {}
        """By incarnation, how many dropped bytes have been told of."""
        self._look_at = time.monotonic() + _LOOK_SECONDS

    def follow(self, processes: Mapping[int, Watch]) -> None:
        """Opens the rings of new ranks while they live, and lets go of the oldest ones."""
        if self._launcher_pid is not None:
            self._sought |= processes.keys() - self._followed
            self._followed = set(processes)
        if processes.keys() == self._followed:
            return
        for watch in (processes[new] for new in processes.keys() - self._followed):
            # A forked rank also has its parent's.
            if ring := max(Ring.held_by(watch.pid), key=_start_of, default=None):
                ring.label = replace(ring.label, initial_rank=watch.initial_rank)
                self._rings[watch.incarnation] = ring
        self._followed = set(processes)
        self._most_at_once = max(self._most_at_once, len(processes))
        ended = [incarnation for incarnation in self._rings if incarnation not in processes]
        for incarnation in ended[: -limits.ENDED_OUTPUTS * self._most_at_once]:
            del self._rings[incarnation]

    def loss(self, now: float, *, is_last: bool = False) -> str:
        """Says what the ranks' destinations have refused since it last said so, if anything."""
        if now < self._look_at and not is_last:
            return ""
        if self._sought - self._rings.keys():
            self._ask_launcher()
        self._sought.clear()
        before, self._told, ranks, lost, error = self._told, {}, set(), 0, 0
        for incarnation, ring in self._rings.items():
            self._told[incarnation] = (header := ring.header()).dropped
            if more := header.dropped - before.get(incarnation, 0):
                ranks.add(ring.label.initial_rank)
                lost, error = lost + more, header.error
        self._look_at = now + (_REPEAT_SECONDS if lost else _LOOK_SECONDS)
        if not lost:
            return ""
        return (
            f"{size(lost)} of the output of {name_ranks(ranks)} could not be written: "
            f"{os.strerror(error)}; `nvres logs` has its end while the job runs"
        )

    def with_last_lines(self, exited: Exited, order: NodeOrder) -> Exited:
        """Not for those that a restart has merely ended, which may be all of a large job's."""
        incarnation = exited.incarnation
        ending = {*order.ending, *(watch.incarnation for watch in order.watch if watch.end)}
        is_routine = exited.code == 0 or (incarnation in ending and exited.code in _AS_ASKED)
        if is_routine and incarnation not in order.blamed:
            return exited
        if incarnation not in self._rings:
            self._ask_launcher()
        if (ring := self._rings.get(incarnation)) is None:
            return exited
        ring.await_copier(time.monotonic() + _COPIER_SECONDS)
        if ring.has_lost_copier and exited.code != -SIGKILL:
            summary = ": ".join(filter(None, (_COPIER_DIED, exited.summary)))
            exited = replace(exited, summary=clip(summary, limits.LINE_CHARS))
        _, data = ring.read(ring.end - logs.PIECE_BYTES, logs.PIECE_BYTES)
        return replace(exited, last_lines=logs.last_lines(data))

    def piece(self, request: GetLogs, order: NodeOrder) -> Piece | None:
        workers = (worker for worker in order.workers if worker.rank == request.initial_rank)
        if not self._of(request) or any(each.incarnation not in self._rings for each in workers):
            self._ask_launcher()
        if not (rings := self._of(request)):
            return None
        kept, cursor = tuple(rings), _first(rings, request)
        later = kept[kept.index(cursor.incarnation) + 1 :]
        if later and cursor.offset >= rings[cursor.incarnation].end:
            cursor, later = Cursor(later[0], 0), later[1:]
        ring = rings[cursor.incarnation]
        start, data = ring.read(cursor.offset, logs.PIECE_BYTES)
        has_more = bool(later) or start + len(data) < ring.end
        return Piece(Cursor(cursor.incarnation, start), data, ring.label.started, has_more, kept)

    def _of(self, request: GetLogs) -> dict[int, Ring]:
        rank = request.initial_rank
        return {n: ring for n, ring in self._rings.items() if ring.label.initial_rank == rank}

    def _ask_launcher(self) -> None:
        """Only when needed, since the first node's launcher has a descriptor for every other."""
        if self._launcher_pid is not None:
            found = {ring.label.incarnation: ring for ring in Ring.held_by(self._launcher_pid)}
            self._rings = dict(sorted(found.items())) or self._rings


def _first(rings: dict[int, Ring], request: GetLogs) -> Cursor:
    if request.after and request.after.incarnation in rings:
        return request.after
    if (wanted := request.last_bytes) is not None:
        for incarnation, ring in reversed(rings.items()):
            if (end := ring.end) >= wanted:
                return Cursor(incarnation, end - wanted)
            wanted -= end
    return Cursor(next(iter(rings)), 0)


def _start_of(ring: Ring) -> float:
    return ring.label.started
