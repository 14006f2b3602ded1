"""Carries out the schedule in one rank. Trouble with snapshots never reaches the script."""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nvres import api, device
from nvres.log import log, warn_once
from nvres.rank.faults import summarize
from nvres.rank.runtime import Runtime
from nvres.torch_private import groups
from nvres.training.snapshots.agents import Agents
from nvres.training.snapshots.contents import Contents, Outline
from nvres.training.snapshots.copying import Digests, Snapshot
from nvres.training.snapshots.costs import CostClock, CostReporter
from nvres.training.snapshots.exchange import Exchange
from nvres.training.snapshots.schedule import NONE, PARTS, Plan, Row, Schedule, Start, Trouble
from nvres.training.state.gradients import MAX_STEPS_PUT_OFF, Gradients
from nvres.wire import snapshots as wire
from nvres.wire.background import BackgroundCall
from nvres.wire.flight_recorder import OWN_GROUP
from nvres.wire.snapshots import Header, Label

_PEER_SECONDS, _MOST_PEER_SECONDS = 2.0, 30.0


class SnapshotWriter:
    """Every rank makes one at the same point, once gloo is known to work between them."""

    def __init__(
        self,
        agents: Agents,
        step: int,
        start: Start,
        runtime: Runtime,
        *,
        has_replicas: bool = False,
    ) -> None:
        """Training goes on from `step`. Of earlier snapshots, only those in `start` stay.

        With `has_replicas`, survivors stand in for ranks that are lost.
        """
        self._agents, self._pool, self._runtime = agents, agents.pool, runtime
        writer, size = agents.writer, len(agents.nodes)
        self.schedule = Schedule(
            writer.generation, writer.rank, agents.nodes, agents.hosts, *agents.settings
        )
        self.schedule.begin(step, start)
        self._reporter = CostReporter(self.schedule, runtime, has_replicas=has_replicas)
        self._is_on = self.schedule.is_on
        self._group: Any = None
        if self._is_on and size > 1:
            self._group = dist.new_group(backend="gloo", group_desc=OWN_GROUP)
            groups.never_waited_in.add(self._group)
        self._step, self._clock = step, CostClock()
        self._round_at, self._step_began = step, time.monotonic()
        self._hook: Any = None
        self._exchange: Exchange | None = None
        self._outline: Outline | None = None
        self._digests: tuple[int, ...] = (0,) * PARTS
        self._last: Snapshot | None = None
        self._sending: tuple[Snapshot, BackgroundCall[None]] | None = None
        self._sent = NONE, 0
        self._trouble = Trouble.NONE
        self._gpu: int | None = None
        self._copies_at_once = False
        self._inherited: frozenset[Label] | None = None
        if self._is_on:
            kept = frozenset(filter(None, start[:2]))
            self._pool.erase_all_but(kept)
            self._pool.was_emptied = False
            self._pool.start_watching()
            self._forget_all_but(kept)

    def open(self) -> None:
        self._pool.is_idle = False
        if self._is_on:
            self._hook = register_optimizer_step_pre_hook(
                torch.compiler.disable(self._before_update)
            )

    def close(self) -> None:
        """Call this when the loop ends."""
        self._pool.is_idle = True
        if self._hook:
            self._hook.remove()
            self._hook = None

    def abandon(self) -> None:
        """For a restart. The snapshots that are complete stay."""
        self.close()
        for snapshot in (self._last, self._sending and self._sending[0]):
            if snapshot:
                snapshot.is_abandoned = True
        self._is_on, self._group, self._exchange, self._outline = False, None, None, None
        self._last = self._sending = None

    def hurry(self) -> None:
        """Every rank calls it at the same point. The next `after_step` then takes a snapshot."""
        self.schedule.due = min(self.schedule.due, self._step + 1)

    def take_last(self, contents: Callable[[], Contents]) -> None:
        """Every rank calls it when the loop has run out. Its last step then has a snapshot."""
        if self._is_on and self._round_at != self._step:
            self._begin_round(self._step, contents, _PEER_SECONDS)

    def wait(self) -> None:
        """Returns once this rank's last snapshot is complete, or has failed."""
        if self._last:
            self._guarded(self._last.wait)

    def forget(self) -> None:
        """The training is over, and no later one may be given its snapshots."""
        self._pool.forget()

    def after_step(
        self,
        step: int,
        contents: Callable[[], Contents],
        saved: int | None,
        *,
        gradients: Gradients | None = None,
    ) -> None:
        """Every rank calls it. `saved` is the step of the newest checkpoint."""
        now = time.monotonic()
        # A pipeline's last stage ends its step long before the first has begun its update.
        patience, self._step_began = _PEER_SECONDS + 2 * (now - self._step_began), now
        self._step, is_behind = step, True
        put_off = MAX_STEPS_PUT_OFF if gradients and gradients.are_accumulating else 0.0
        put_off = math.inf if gradients and gradients.are_unreduced else put_off
        while self._is_on and is_behind and step >= self.schedule.due + put_off:
            with api.section("checkpoint", kind="wait"):
                is_behind = self._begin_round(step, contents, min(patience, _MOST_PEER_SECONDS))
        if self._agents.writer.rank == 0:
            self._reporter.after_step(step, saved)

    def _begin_round(self, step: int, contents: Callable[[], Contents], patience: float) -> bool:
        """Returns True if it has only caught up with an earlier one."""
        if self._exchange is None:
            if self._last:
                self._guarded(self._last.wait)
            if self._outline is None:
                self._guarded(partial(self._measure, contents))
            self._exchange = Exchange(self._row(step), self._group)
        was_late, self._round_at = self._exchange.is_late, step
        if (rows := self._exchange.rows(patience)) is None:
            return False
        self._exchange, self._last = None, None
        with self._clock.costing():
            plan = self.schedule.decide(rows)
            self._forget_all_but(plan.keep)
            if plan.drops == "all":
                self._pool.forget()
                self._outline = None  # The state may shrink, as when gradients prove not to count.
            elif plan.drops:
                self._pool.forget(only_copies=True)
            if plan.takes and not was_late:
                self._guarded(partial(self._take, step, contents, plan, rows))
        return was_late

    def _before_update(self, *_: object) -> None:
        """The rows are sent now, so that no rank has to wait for them at the step's end."""
        last, gpu = self._last, device.initialized()
        if gpu and gpu.is_current_stream_capturing():
            return
        if last and last.is_copying:
            self._wait_for_copy(last)
        is_due = self._step + 1 >= self.schedule.due and self._exchange is None
        if is_due and self._outline and (last is None or last.is_done):
            with self._clock.costing():
                self._exchange = Exchange(self._row(self._step + 1), self._group)

    def _wait_for_copy(self, snapshot: Snapshot) -> None:
        """The GPU has work queued, so the wait costs only the time for which that idles."""
        gpu = device.initialized()
        with gpu.device(self._gpu):
            events = [gpu.Event(enable_timing=True) for _ in range(2)]
            events[0].record()
            with api.section("checkpoint", kind="wait"):
                snapshot.wait_for_copy()
            events[1].record()
            self._clock.idles.append(events)

    def _measure(self, contents: Callable[[], Contents]) -> None:
        outline = Outline(contents(), None)
        if self._group and not any(self._digests):
            self._digests = Digests(outline, [True] * PARTS).read()
        outline.tensors.clear()
        self._outline = outline

    def _take(
        self, step: int, contents: Callable[[], Contents], plan: Plan, rows: list[Row]
    ) -> None:
        assert self._outline
        planned, writer = sum(self._outline.sizes), self._agents.writer
        self._outline = outline = Outline(contents(), self._outline)
        if sum(outline.sizes) > plan.growth * planned:
            outline.tensors.clear()
            return
        placement = outline.table.place(plan.shares)
        self._gpu = next((t.device.index for t in outline.tensors if not t.is_cpu), None)
        with self._clock.paused():
            buffer = self._pool.take(placement.end, plan.keep, plan.buffers, self._gpu)
        label, size = Label(writer.generation, step), len(rows)
        header = Header(label, writer.rank, size, placement.unique_end, self.schedule.every)
        self._last = snapshot = Snapshot(outline, placement, buffer, header, self._runtime.gate)
        snapshot.begin([not share.is_alone for share in plan.shares], self._gpu)
        self._runtime.progress.copied += placement.end
        self._clock.has_taken = True
        if self._copies_at_once and snapshot.is_copying:
            self._wait_for_copy(snapshot)
        if plan.sends and (target := self.schedule.targets[writer.rank]) is not None:
            send = partial(self._send, snapshot, target, rows[target].port, self.schedule.copied)
            self._sending = snapshot, BackgroundCall(send, "snapshot-copy")

    def _send(self, snapshot: Snapshot, target: int, port: int, keep: Label | None) -> None:
        began, agents = time.monotonic(), self._agents
        try:
            with closing(agents.connect(agents.nodes[target], port)) as agent:
                if snapshot.send(agent, agents.writer, keep):
                    self._sent = snapshot.header.label.step, self._step
        except OSError as error:
            log.info("a snapshot was not copied to the host of rank %d: %s", target, error)
        # Encrypting and decrypting each keep a core busy, which only a GPU's host has to spare.
        # They also limit each rank's copies to about 0.4 GB a second.
        self._clock.copy_costs.append(0 if self._gpu is not None else time.monotonic() - began)

    def _row(self, step: int) -> Row:
        last, pool, clock = self._last, self._pool, self._clock
        if last:
            self._guarded(last.wait)
            self._copies_at_once |= last.found_changes
            self._digests = last.header.digests or self._digests
        if self._sending and self._sending[1].is_done:
            self._sending = None
        trouble, self._trouble = self._trouble, Trouble.NONE
        if pool.was_emptied:
            trouble, pool.was_emptied = Trouble.EMPTIED, False
            pool.hold()  # The last answer may be from before the shortage.
        trouble = trouble or (Trouble.NONE if pool.answer else Trouble.NO_AGENT)
        trouble = trouble or (Trouble.NON_FINITE if last and last.is_non_finite else Trouble.NONE)
        answer = pool.answer or wire.Answer()
        clock.end_round(step, last.background_seconds if last else 0)
        sizes = self._outline.sizes if self._outline else (0, 0, 0)
        return Row(
            step=step,
            taken=last.header.label.step if last and last.is_complete and not trouble else NONE,
            trouble=trouble,
            replicated_digest=self._digests[0],
            sharded_digest=self._digests[1],
            replicated_bytes=sizes[0],
            sharded_bytes=sizes[1],
            other_bytes=sizes[2],
            room=answer.room,
            port=answer.port,
            is_sending=self._sending is not None,
            sent=self._sent[0],
            sent_during=self._sent[1],
            **clock.microseconds(),
        )

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            self._trouble = Trouble.NO_MEMORY
            log.info("a snapshot was not taken: %s", error)
        except Exception as error:
            self._trouble, rank = Trouble.ERROR, self._agents.writer.rank
            log.debug("a snapshot failed", exc_info=True)
            warn_once("snapshot", f"rank {rank} can't take a snapshot: {summarize(error)}")

    def _forget_all_but(self, keep: frozenset[Label]) -> None:
        writer = self._agents.writer
        inherited = frozenset(label for label in keep if label.generation < writer.generation)
        if writer.generation and inherited != self._inherited:
            self._inherited = inherited
            with suppress(OSError), self._clock.paused():
                self._pool.hold()
                self._pool.ask(wire.Forget(writer.training, writer.generation, tuple(inherited)))
