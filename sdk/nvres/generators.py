"""Reads and sets the state of random number generators, as bytes that can be compared and sent."""

import ctypes
import pickle
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from nvres import device

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_MT19937_BYTES = 625 * 4
"""The size of a Mersenne twister's words and its position among them."""
_DEEPEST = 5
_MAX_ITEMS = 32

States = dict[str, bytes]
"""Each generator's state, by name."""


class Generators:
    """The global generators of Python, numpy, torch and the rank's GPU, and any that are added."""

    def __init__(self) -> None:
        self.added: dict[str, Any] = {}
        self.gpu_index: int | None = None
        self._last: dict[str, tuple[object, bytes]] = {}

    def states(self) -> States:
        states = {name: self._state_of(name, each) for name, each in self._on_host().items()}
        if gpu := self._gpu():
            states["device"] = gpu.get_rng_state(self.gpu_index).numpy().tobytes()
        return states

    def restore(self, states: States) -> None:
        """A generator that `states` lacks stays as it is."""
        for name, generator in self._on_host().items():
            if name in states:
                set_state(generator, states[name])
        if "device" in states and (gpu := self._gpu()):
            gpu.set_rng_state(as_tensor(states["device"]), self.gpu_index)

    def rewind_gpu(self) -> None:
        """Puts the GPU's generator back to where its last seed left it."""
        if gpu := self._gpu():
            with gpu.device(self.gpu_index):
                gpu.manual_seed(gpu.initial_seed())

    def _state_of(self, name: str, generator: Any) -> bytes:
        """Caches the state, since Python and numpy are slow to give it and most steps draw none."""
        memory, last = _memory_of(generator), self._last.get(name)
        if memory and last and last[0] == memory:
            return last[1]
        state = state_of(generator)
        # numpy hands out a cached normal number without changing that memory.
        is_spare = generator is np.random and pickle.loads(state)["has_gauss"]
        self._last[name] = None if is_spare else memory, state
        return state

    def _on_host(self) -> dict[str, Any]:
        return {"random": random, "numpy": np.random, "torch": torch.default_generator} | self.added

    def _gpu(self) -> Any:
        gpu = device.initialized()
        if gpu and self.gpu_index is None:
            self.gpu_index = device.own_index(gpu)
        return None if self.gpu_index is None else gpu


def is_generator(obj: object) -> bool:
    return isinstance(obj, _KINDS) and not isinstance(obj, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state, 5)
    if generator is random or isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate(), 5)
    state = generator.get_state(legacy=False)
    if "key" in state["state"]:  # As bytes it is pickled several times faster.
        state["state"]["key"] = state["state"]["key"].tobytes()
    return pickle.dumps(state, 5)


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(as_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    else:
        fields = pickle.loads(state)
        if "key" in fields["state"]:
            fields["state"]["key"] = np.frombuffer(fields["state"]["key"], np.uint32)
        generator.set_state(fields)


def seed_all(seed: int) -> None:
    """Seeds the global generators. The seed has 32 bits, which is all that numpy takes."""
    random.seed(seed)
    np.random.seed(seed)
    # Before CUDA is in use, torch.manual_seed would queue a call and a traceback each time.
    torch.default_generator.manual_seed(seed)
    if gpu := device.initialized():
        gpu.manual_seed_all(seed)  # The model need not be on the current device.


def generators_in(obj: object, name: str) -> dict[str, Any]:
    """The generators that the object holds at any depth, by their paths from `name`."""
    return {path: part for path, part in parts_of(obj, name) if is_generator(part)}


def parts_of(obj: object, name: str) -> Iterator[tuple[str, Any]]:
    """Walks the object's attributes, nearest first. Long lists and dicts are data, and skipped."""
    seen, level = {id(obj), id(torch.default_generator)}, [(name, obj)]
    for _ in range(_DEEPEST):
        yield from level
        below = []
        for path, part in level:
            for key, item in _items_of(part):
                if id(item) not in seen:
                    seen.add(id(item))
                    below.append((f"{path}.{key}", item))
        level = below
    yield from level


def _items_of(part: Any) -> list[tuple[Any, Any]]:
    if type(part) in (list, tuple, dict):
        items = part.items() if type(part) is dict else enumerate(part)
        return list(islice(items, _MAX_ITEMS)) if len(part) <= _MAX_ITEMS else []
    if isinstance(part, type | type(random) | torch.Tensor) or is_generator(part):
        return []
    return list(getattr(part, "__dict__", {}).items())


def _memory_of(generator: Any) -> object:
    """The raw memory of either global Mersenne twister, or None for any other generator."""
    if generator is random:
        own: Any = random.getstate.__self__  # type: ignore[attr-defined]
        header, size = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        return ctypes.string_at(id(own) + header, size - header), own.gauss_next
    bits = generator.get_bit_generator() if generator is np.random else None
    if type(bits) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    return None


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
