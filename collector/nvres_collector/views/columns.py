"""A job's ranks as arrays, so that a frame of a large job takes no Python work for each rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from nvres.wire.telemetry import GpuReading, Health
from nvres.wire.views import RankState, RankView
from nvres_collector.analysis.statistics import Flags, Floats, Ints

GPU_FIGURES = ("temperature_c", "sm_clock_mhz", "power_w")


class Process(Protocol):
    @property
    def initial_rank(self) -> int: ...
    @property
    def rank(self) -> int | None: ...
    @property
    def host(self) -> str: ...
    @property
    def gpu(self) -> GpuReading | None: ...
    @property
    def health(self) -> tuple[Health, ...]: ...


class Rating(Protocol):
    @property
    def score(self) -> float | None: ...
    @property
    def wait_share(self) -> float | None: ...
    @property
    def clock(self) -> str | None: ...
    @property
    def group(self) -> str | None: ...
    @property
    def slowest_section(self) -> str | None: ...


class Words(NamedTuple):
    """A column of words that repeat. No word counts as an empty one."""

    distinct: list[str]
    """In the order in which they first come."""
    codes: Ints

    @classmethod
    def of(cls, words: Iterable[str | None]) -> "Words":
        listed = [word or "" for word in words]
        numbers = {word: number for number, word in enumerate(dict.fromkeys(listed))}
        return cls(list(numbers), np.fromiter(map(numbers.__getitem__, listed), np.intp))

    def where(self, test: Callable[[str], bool]) -> Flags:
        return np.fromiter(map(test, self.distinct), bool)[self.codes]

    def counts(self) -> Counter[str]:
        return Counter(dict(zip(self.distinct, np.bincount(self.codes).tolist(), strict=True)))

    def among(self, *words: str) -> Flags:
        return self.where(words.__contains__)


class RankColumns:
    """Each column is made when it is first needed, and then serves every viewer.

    The sequences have one item for each rank. `view` gives all of the rank at a place in them.
    """

    def __init__(
        self,
        processes: Sequence[Process],
        ratings: Sequence[Rating],
        states: Sequence[RankState],
        findings: Sequence[str | None],
        view: Callable[[int], RankView],
    ) -> None:
        self._processes, self._ratings = processes, ratings
        self._states, self._findings = states, findings
        self.view = view
        self._readings: dict[str, Floats] = {}

    @classmethod
    def of(cls, views: Sequence[RankView]) -> "RankColumns":
        states, findings = [view.state for view in views], [view.finding for view in views]
        return cls(views, views, states, findings, views.__getitem__)

    def __len__(self) -> int:
        return len(self._processes)

    def prepare(self, pause: Callable[[], None]) -> None:
        """Makes the columns that most viewers need, so that none has to wait for them."""
        for name in (
            "initial_ranks",
            "ranks",
            "wait_shares",
            "is_unhealthy",
            "clocks",
            "hosts",
            "findings",
            "groups",
            "slowest_sections",
            "gpu_names",
        ):
            pause()
            getattr(self, name)
        for name in GPU_FIGURES if self.has_gpus else ():
            pause()
            self.reading(name)

    def place_of(self, initial_rank: int) -> int | None:
        places = np.flatnonzero(self.initial_ranks == initial_rank)
        return int(places[0]) if len(places) else None

    @cached_property
    def initial_ranks(self) -> Ints:
        return np.array([each.initial_rank for each in self._processes], np.intp)

    @cached_property
    def ranks(self) -> Ints:
        """A spare or a lost process has -1."""
        return np.array(
            [-1 if each.rank is None else each.rank for each in self._processes], np.intp
        )

    @cached_property
    def scores(self) -> Floats:
        return _finite([each.score for each in self._ratings])

    @cached_property
    def wait_shares(self) -> Floats:
        return _finite([each.wait_share for each in self._ratings])

    @cached_property
    def is_unhealthy(self) -> Flags:
        return np.array(
            [is_unhealthy(each) if each.health else False for each in self._processes], bool
        )

    @cached_property
    def has_gpus(self) -> bool:
        return any(map(attrgetter("gpu"), self._processes))

    @cached_property
    def clocks(self) -> tuple[str, ...]:
        return tuple(sorted(filter(None, {each.clock for each in self._ratings})))

    @cached_property
    def hosts(self) -> Words:
        return Words.of(map(attrgetter("host"), self._processes))

    @cached_property
    def states(self) -> Words:
        return Words.of(self._states)

    @cached_property
    def findings(self) -> Words:
        return Words.of(self._findings)

    @cached_property
    def groups(self) -> Words:
        return Words.of(map(attrgetter("group"), self._ratings))

    @cached_property
    def slowest_sections(self) -> Words:
        return Words.of(map(attrgetter("slowest_section"), self._ratings))

    @cached_property
    def gpu_names(self) -> Words:
        return Words.of([each.gpu.name if each.gpu else None for each in self._processes])

    def reading(self, name: str) -> Floats:
        """A field of `GpuReading`."""
        if name not in self._readings:
            self._readings[name] = _finite(
                [getattr(each.gpu, name, None) for each in self._processes]
            )
        return self._readings[name]


def is_unhealthy(process: Process) -> bool:
    return "fail" in [result.status for result in process.health]


def _finite(values: list[float | None]) -> Floats:
    """NaN is unknown."""
    numbers = np.array(values, float)
    numbers[np.isinf(numbers)] = np.nan
    return numbers
