"""Tells by their values whether tensors have changed. Writes through `.data` pass every hook.

On a CPU it hashes all their bytes. On a GPU that would take a kernel for each tensor, so it takes
norms in double precision, and each tensor's first numbers, and does not wait for them.
"""

import ctypes
import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from nvres.torch_private.training_state import norms, plain_tensors

_FIRST_NUMBERS = 64
_PLAIN = (Tensor, nn.Parameter)
_IS_CPU, _BYTES = attrgetter("is_cpu"), attrgetter("nbytes")
_HAVE_NORMS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_Batches = dict[Hashable, tuple[list[int], list[Tensor]]]
"""The tensors of each device and dtype, with the number of each tensor's group."""


class Fingerprint:
    """A fingerprint of groups of values. Groups are numbered, and each is compared as a whole."""

    def __init__(
        self, groups: Sequence[Collection[Any]], last: "Fingerprint | None" = None
    ) -> None:
        """Passing `last`, an earlier fingerprint of the same tensors, makes this one faster."""
        self._places = _places(groups)
        self._summaries: list[_Summary] = []
        self._owners: list[int] = []
        self._memory: list[Any] = []
        self._count = len(groups)
        if last and self._places and last._places == self._places and last._memory:
            self._owners, self._memory = last._owners, last._memory
            self._digests = list(map(xxh3_64_intdigest, self._memory))
            return
        self._digests = []
        batches: _Batches = {}
        for number, values in enumerate(groups):
            self._add(number, values, batches)
        self._summaries = [_Summary(*batch) for batch in batches.values()]
        if self._places and all(map(_is_plain_memory, chain.from_iterable(groups))):
            self._memory = list(map(_memory_of, chain.from_iterable(groups)))

    def _add(self, number: int, values: Iterable[Any], batches: _Batches) -> None:
        for value in values:
            if isinstance(value, dict | list | tuple):
                self._add(number, value.values() if isinstance(value, dict) else value, batches)
            elif isinstance(value, Tensor) and not value.is_cpu:
                for plain in filter(Tensor.numel, plain_tensors(value)):
                    owners, tensors = batches.setdefault((plain.device, plain.dtype), ([], []))
                    owners.append(number)
                    tensors.append(plain)
            elif isinstance(value, Tensor | int | float):
                self._owners.append(number)
                self._digests.append(
                    digest_of(value)
                    if isinstance(value, Tensor)
                    else xxh3_64_intdigest(repr(value).encode())
                )

    @property
    def is_on_host(self) -> bool:
        """If false, reading the fingerprint waits for the device."""
        return not self._summaries

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        groups: list[list[int]] = [[] for _ in range(self._count)]
        for owner, digest in zip(self._owners, self._digests, strict=True):
            groups[owner].append(digest)
        for summary in self._summaries:
            summary.add_to(groups)
        return groups

    def differences(self, other: "Fingerprint") -> set[int]:
        """The numbers of the groups that differ."""
        pairs = enumerate(zip(self.groups, other.groups, strict=True))
        return {number for number, (ours, theirs) in pairs if ours != theirs}

    def digest(self, numbers: list[int]) -> int:
        """One digest of the numbered groups. It is equal on ranks that hold equal values."""
        return hash(tuple(chain.from_iterable(map(self.groups.__getitem__, numbers))))


class _Summary:
    """The norms and first numbers of tensors that share a dtype and a device."""

    def __init__(self, owners: list[int], tensors: list[Tensor]) -> None:
        self._owners = owners
        self._sizes = [min(tensor.numel(), _FIRST_NUMBERS) for tensor in tensors]
        with torch.no_grad():
            if tensors[0].dtype in _HAVE_NORMS:
                self._totals = norms(tensors)
            else:
                self._totals = torch.stack(list(map(_sum_of_bytes, tensors)))
            self._first = torch.cat(list(map(_first_numbers, tensors, self._sizes)))

    def add_to(self, groups: list[list[int]]) -> None:
        totals, first = self._totals.cpu(), self._first.cpu().split(self._sizes)
        for owner, total, numbers in zip(self._owners, totals, first, strict=True):
            groups[owner] += digest_of(total), digest_of(numbers)


def digest_of(tensor: Tensor) -> int:
    """A digest of all of a tensor's bytes. A tensor on a device is copied to the host first."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_meta:
        return hash(tuple(map(_digest_of_dense, plain_tensors(tensor))))
    return _digest_of_dense(tensor)


def _digest_of_dense(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.detach().cpu().contiguous()
    return xxh3_64_intdigest(_memory_of(tensor))


def bytes_of(tensor: Tensor) -> bytes:
    """The bytes of a contiguous CPU tensor."""
    return bytes(_memory_of(tensor))


def _memory_of(tensor: Tensor) -> Any:
    """A view by address, since numpy lacks some of torch's dtypes and forbids later resizing."""
    size = tensor.nbytes
    return (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b""


def _is_plain_memory(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.is_cpu and tensor.is_contiguous()


def _places(groups: Sequence[Collection[Any]]) -> list[list[int]] | None:
    """The addresses and sizes of the values, or None unless all are dense CPU tensors."""
    values = list(chain.from_iterable(groups))
    try:
        if not all(map(_IS_CPU, values)):
            return None
        sizes = list(map(len, groups))
        return [sizes, list(map(Tensor.data_ptr, values)), list(map(_BYTES, values))]
    except (AttributeError, RuntimeError):
        return None


def _first_numbers(tensor: Tensor, count: int) -> Tensor:
    return tensor.as_strided((count,), (0 if 0 in tensor.stride() else 1,))


def _sum_of_bytes(tensor: Tensor) -> Tensor:
    """Adds eight bytes at a time where it can, since `sum` first widens each number to that."""
    raw = tensor.detach().reshape(-1).view(torch.uint8)
    is_aligned = raw.numel() % 8 == raw.storage_offset() % 8 == 0
    return (raw.view(torch.int64) if is_aligned else raw).sum()
