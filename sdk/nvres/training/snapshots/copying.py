"""Takes one snapshot into a buffer, and sends it to another host.

On a CPU the copy is made at once: proving afterwards that nothing had changed meanwhile would cost
as much. From a GPU the weights are copied on a stream of our own, during the next forward and
backward pass, and a fingerprint before and after shows whether the script has left them alone.
"""

import functools
import os
import time
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from xxhash import xxh3_64_intdigest

from nvres import device
from nvres.link.snapshot_client import SnapshotClient
from nvres.rank.errors import RankShouldRestart
from nvres.rank.gate import Gate
from nvres.torch_private.training_state import copy_all, identities
from nvres.training.snapshots.buffers import Buffer
from nvres.training.snapshots.contents import Outline, Placement
from nvres.training.snapshots.schedule import PARTS
from nvres.training.state.fingerprint import Fingerprint
from nvres.training.state.values import non_finite_in
from nvres.wire import snapshots as wire
from nvres.wire.background import BackgroundCall
from nvres.wire.snapshots import HEADER_BYTES, Header, Label, Writer


class Digests:
    """Of the parts of the weights that are `wanted`, as they are at this point of the stream."""

    def __init__(self, outline: Outline, wanted: list[bool]) -> None:
        self._wanted, self._forms = wanted, outline.table.digests
        self._values = Fingerprint([outline.of_part(n) if wanted[n] else [] for n in range(PARTS)])

    def read(self) -> tuple[int, ...]:
        """Positive numbers of 62 bits, or 0 for a part that is not wanted."""
        both = (hash((self._forms[n], self._values.digest([n]))) for n in range(PARTS))
        return tuple(
            wanted * (each % 2**61 + 1) for wanted, each in zip(self._wanted, both, strict=True)
        )


class Snapshot:
    """One rank's, of one step. `header` is filled in as the copy ends."""

    def __init__(
        self, outline: Outline, placement: Placement, buffer: Buffer, header: Header, gate: Gate
    ) -> None:
        self.header, self.buffer = header, buffer
        self.is_complete = self.found_changes = self.is_non_finite = self.is_abandoned = False
        self.background_seconds = self._began = 0.0
        self._outline, self._placement, self._gate = outline, placement, gate
        self._copying: BackgroundCall[tuple[int, ...] | None] | None = None
        self._finishing: BackgroundCall[None] | None = None

    def begin(self, shared: list[bool], gpu: int | None) -> None:
        """`shared` says which parts other ranks hold alike, and so need a digest."""
        outline = self._outline
        at_once, small, weights = (list[tuple[Tensor, Tensor]]() for _ in range(3))
        for number, view in zip(self._placement.starts, self._views(), strict=True):
            tensor = outline.tensors[number]
            later = weights if outline.is_weight[number] else small
            (at_once if tensor.is_cpu or tensor.device.index != gpu else later).append(
                (view, tensor)
            )
        # State that is offloaded may still be on its way, or stem from an aborted collective.
        if device.initialized() and (gpu is None or any(t.is_pinned() for _, t in at_once)):
            self._gate.wait()
        copy_all([view for view, _ in at_once], [tensor for _, tensor in at_once])
        if gpu is None:
            self._finish(Digests(outline, shared).read())
            return
        with device.initialized().device(gpu):
            _queue_copies(small)
            sources = [tensor for _, tensor in weights]
            before = Digests(outline, shared), Fingerprint([sources]), identities(sources)
            (reached := device.initialized().Event(blocking=True)).record()
        self.buffer.is_busy = True
        self._copying = BackgroundCall(
            functools.partial(self._copy_weights, weights, gpu, reached, *before), "snapshot"
        )
        self._finishing = BackgroundCall(self._finish_later, "snapshot")

    @property
    def is_copying(self) -> bool:
        return self._copying is not None and not self._copying.is_done

    @property
    def is_done(self) -> bool:
        return self._finishing is None or self._finishing.is_done

    def wait_for_copy(self) -> None:
        """After this the weights may change."""
        if self._copying:
            self._copying.wait()

    def wait(self) -> None:
        """Raises what went wrong in the background."""
        if self._finishing:
            self._finishing.result()

    def send(self, agent: SnapshotClient, writer: Writer, keep: Label | None) -> bool:
        """Has that agent hold a copy, beside the one called `keep`. False if there is none."""
        self.wait()
        if not self.is_complete:
            return False
        header, file = self.header, self.buffer.descriptor
        inode = agent.ask(wire.BeginCopy(writer, header.unique_end, keep)).inode

        def writes(start: int, size: int, to: int) -> Iterator[wire.Write]:
            for done in range(0, size, wire.CHUNK_BYTES):
                if self.is_abandoned or self.buffer.label != header.label:
                    raise InterruptedError("the snapshot has been given up")
                data = os.pread(file, min(wire.CHUNK_BYTES, size - done), start + done)
                yield wire.Write(inode, to + done, data)

        tensors = writes(HEADER_BYTES, header.unique_end - HEADER_BYTES, HEADER_BYTES)
        manifest = writes(header.manifest_at, header.manifest_bytes, header.unique_end)
        deque(agent.ask_all(chain(tensors, manifest)), maxlen=0)
        moved = replace(header, manifest_at=header.unique_end, is_copy=True)
        agent.ask(wire.Write(inode, 0, moved.packed()))
        return True

    def _views(self) -> list[Tensor]:
        buffer, pieces = self.buffer, self._outline.table.pieces
        if buffer.views[0] is not self._placement:
            views = [
                buffer.memory[start : start + pieces[n].size]
                .view(pieces[n].dtype)
                .view(pieces[n].shape)
                for n, start in self._placement.starts.items()
            ]
            buffer.views = self._placement, views
        return buffer.views[1]

    def _copy_weights(
        self,
        weights: list[tuple[Tensor, Tensor]],
        gpu: int,
        reached: Any,
        digests: Digests,
        values: Fingerprint,
        versions: object,
    ) -> tuple[int, ...] | None:
        """Returns the digests, or None if the copy is not to be trusted."""
        sources = [tensor for _, tensor in weights]
        with device.beside_captures(gpu):
            reached.synchronize()
            self._began = time.monotonic()
            is_sound = _is_open(self._gate)
            with device.initialized().stream(_stream(gpu)):
                _queue_copies(weights)
                after = Fingerprint([sources])
                (copied := device.initialized().Event(blocking=True)).record()
                copied.synchronize()
                self.found_changes = bool(values.differences(after))
                self.found_changes |= versions != identities(sources)
                return digests.read() if is_sound and not self.found_changes else None

    def _finish_later(self) -> None:
        assert self._copying
        try:
            if digests := self._copying.result():
                self._finish(digests)
                self.background_seconds = time.monotonic() - self._began
        finally:
            self._outline.tensors.clear()
            self.buffer.is_busy = False
            if self.buffer.is_discarded:
                self.buffer.discard()

    def _finish(self, digests: tuple[int, ...]) -> None:
        placement, pieces = self._placement, self._outline.table.pieces
        self._outline.tensors.clear()
        self.header = replace(self.header, digests=digests)
        # Whole runs are quicker to look at. What is found in one may be a mask, or mere padding.
        runs = (self.buffer.memory[start:end].view(dtype) for dtype, start, end in placement.runs)
        values = zip(placement.starts, self._views(), strict=True)
        if any(map(non_finite_in, runs)) and not self._outline.is_finite(dict(values)):
            self.is_non_finite = True
            return
        memory = self.buffer.memory.numpy().data
        checksums = {
            number: xxh3_64_intdigest(memory[start : start + pieces[number].size])
            for number, start in placement.starts.items()
        }
        manifest = self._outline.manifest(placement, checksums)
        os.pwrite(self.buffer.descriptor, manifest, len(memory))
        self.header = replace(
            self.header,
            manifest_at=len(memory),
            manifest_bytes=len(manifest),
            manifest_checksum=xxh3_64_intdigest(manifest),
        )
        if not (self.is_abandoned or self.buffer.is_discarded):
            os.pwrite(self.buffer.descriptor, self.header.packed(), 0)
            self.is_complete = True


@torch.no_grad()
def _queue_copies(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for view, tensor in pairs:
        view.copy_(tensor, non_blocking=True)


def _is_open(gate: Gate) -> bool:
    """If it is, what the device has done so far owes nothing to an aborted collective."""
    try:
        gate.check()
    except RankShouldRestart:
        return False
    return True


@functools.cache
def _stream(gpu: int) -> Any:
    """Always the same one, since torch hands streams out in turn, and some are NCCL's."""
    return device.initialized().Stream()
