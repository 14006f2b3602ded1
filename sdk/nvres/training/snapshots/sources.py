"""Reads one snapshot's buffer, on this host or another, and checks every byte that it reads."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from nvres.link.snapshot_client import SnapshotClient
from nvres.rank.progress import Progress
from nvres.training.peers import as_bytes
from nvres.training.snapshots.agents import Agents
from nvres.training.snapshots.contents import Manifest
from nvres.wire import snapshots as wire
from nvres.wire.snapshots import Held


class Source:
    """One complete buffer, on this host or another. Once it has a `problem`, it is not used."""

    def __init__(self, node: str, held: Held, agents: Agents) -> None:
        assert held.header
        self.node, self.header, self.is_local = node, held.header, node == agents.own_node
        self.problem = ""
        self._handle, self._agents = held.handle, agents

    @cached_property
    def manifest(self) -> Manifest | None:
        data, header = bytearray(self.header.manifest_bytes), self.header
        with self._noting_problems(), closing(self._open()) as buffer:
            _fill(data, buffer, header.manifest_at, header.manifest_checksum)
        return None if self.problem else Manifest.unpack(bytes(data))

    @cached_property
    def stored(self) -> dict[tuple[str, str], int]:
        """The number of each piece whose values it has."""
        if (manifest := self.manifest) is None:
            return {}
        end = self.header.unique_end if self.header.is_copy else math.inf
        return {manifest.pieces[n][:2]: n for n, start in manifest.starts.items() if start < end}

    def read(self, reads: "list[Read]", progress: Progress) -> None:
        manifest = self.manifest
        assert manifest
        with self._noting_problems(), closing(self._open()) as buffer:
            for number, target, region in reads:
                piece, values = manifest.pieces[number], target
                if region or not (target.is_cpu and target.is_contiguous()):
                    values = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
                _fill(
                    as_bytes(values).numpy(),
                    buffer,
                    manifest.starts[number],
                    manifest.checksums[number],
                )
                if values is not target:
                    target.copy_(values[region] if region else values)
                progress.copied += piece.size

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problem = str(error)

    def _open(self) -> "_LocalBuffer | _RemoteBuffer":
        if self.is_local:
            return _LocalBuffer(self._handle.open())
        return _RemoteBuffer(self._agents.connect(self.node), self._handle.inode)


class _LocalBuffer(NamedTuple):
    descriptor: int

    def fill(self, into: memoryview, offset: int) -> None:
        while into and (count := os.preadv(self.descriptor, [into], offset)):
            into, offset = into[count:], offset + count

    def close(self) -> None:
        os.close(self.descriptor)


class _RemoteBuffer(NamedTuple):
    agent: SnapshotClient
    inode: int

    def fill(self, into: memoryview, offset: int) -> None:
        starts = range(0, len(into), wire.CHUNK_BYTES)
        reads = (wire.Read(self.inode, offset + start, len(into) - start) for start in starts)
        for answer, start in zip(self.agent.ask_all(reads), starts, strict=True):
            into[start : start + len(answer.data)] = answer.data

    def close(self) -> None:
        self.agent.close()


def _fill(memory: Any, buffer: _LocalBuffer | _RemoteBuffer, offset: int, checksum: int) -> None:
    buffer.fill(into := memoryview(memory).cast("B"), offset)
    if xxh3_64_intdigest(into) != checksum:
        raise OSError("it is damaged")


class Read(NamedTuple):
    """A stored piece, or some of it, and where it goes."""

    number: int
    target: Tensor
    region: tuple[slice, ...] | None = None
