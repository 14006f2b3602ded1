"""What a job's collectors and agents keep in its store, so that the collector can move.

The store is a folder in a shared home, or in etcd. It holds:

    claim-N       where the job's Nth collector listens. Whoever creates it starts that collector.
    heartbeat-N   that collector's sign of life.
    log/          its decisions, which the next collector carries on from.
"""

from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

import msgspec

from nvres.wire.base import Count, Message, Name, Record
from nvres.wire.errors import NvresError
from nvres.wire.nodes import Launcher, Outcome

HEARTBEAT_SECONDS = 0.5
_NODES_ANSWERED_PER_SECOND = 2_000
_WATCHFUL_NODES = 64
_CLAIM = "claim-"
_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


class StoreError(NvresError):
    """The store did not do what was asked, or it is unknown whether it did."""


class StoreGone(StoreError):
    """The job's folder has been deleted, so nobody can claim."""

    def __init__(self) -> None:
        super().__init__("the job's folder is not there")


class StoreSpec(Record, frozen=True):
    """How to reach a job's store."""

    kind: Literal["home", "etcd"]
    job_key: Name
    urls: tuple[str, ...] = ()
    """Of etcd's members."""
    cert: tuple[str, ...] = ()
    """The files of the client's certificate and of its key."""
    ca_cert: str | None = None

    def __str__(self) -> str:
        return "the shared home" if self.kind == "home" else f"etcd at {self.urls[0]}"


class Store(Protocol):
    """Each call is atomic, sees all that came before it, may hang, and may raise `StoreError`."""

    def create(self, name: str, value: bytes) -> bool:
        """False if the name is taken."""

    def put(self, name: str, value: bytes) -> None: ...

    def get(self, name: str) -> bytes | None: ...

    def names(self, folder: str = "") -> list[str]: ...

    def delete(self, name: str) -> None: ...


class Call(Protocol[_T_co]):
    """Work on the store that is under way, as a `BackgroundCall` is."""

    is_done: bool

    def result(self, seconds: float | None = None) -> _T_co: ...


class StartCall(Protocol):
    def __call__(self, function: Callable[[], _T], name: str) -> Call[_T]: ...


class Claim(Record, frozen=True):
    number: int
    collector: str = ""
    """Its address. That of the first is known from the rendezvous."""

    def make(self, store: Store) -> bool:
        """The election: of all who try with one number, only one gets True."""
        return store.create(f"{_CLAIM}{self.number}", msgspec.json.encode(self))

    @staticmethod
    def newest_number(store: Store) -> int:
        claims = [name for name in store.names() if name.startswith(_CLAIM)]
        if not claims:
            raise StoreGone
        return max(int(name.removeprefix(_CLAIM)) for name in claims)

    @classmethod
    def newest(cls, store: Store) -> "Claim":
        if (found := store.get(f"{_CLAIM}{cls.newest_number(store)}")) is None:
            raise StoreGone
        return msgspec.json.decode(found, type=cls)


class Heartbeat(Record, frozen=True):
    """It shows life by changing, since hosts' clocks may disagree."""

    time: float
    order: tuple[int, int] = (0, 0)
    """The collector's term and serial. With none, its agent beats for it, by a clock of its own."""
    is_outnumbered: bool = False
    """More nodes are silent than heard, so it is probably the collector that is cut off."""
    given_up: tuple[str, ...] = ()
    """The nodes that the job has gone on without."""
    outcome: Outcome | None = None
    has_ended: bool = False

    def write(self, store: Store, claim: int) -> None:
        store.put(f"heartbeat-{claim}", msgspec.json.encode(self))

    @classmethod
    def read(cls, store: Store, claim: int) -> "Heartbeat | None":
        found = store.get(f"heartbeat-{claim}")
        return None if found is None else msgspec.json.decode(found, type=cls)


class Pin(Message, frozen=True):
    """While it is on, an agent claims nothing, so the collector may decide without the store."""

    claim: Count
    version: tuple[Count, Count]
    """The one with the highest holds."""
    is_on: bool


class PinSeen(Message, frozen=True):
    node: Name
    pin: Pin


def longest_interval(launcher: Launcher) -> float:
    """How often any agent makes sure of its collector, which cannot answer thousands a second."""
    affordable = launcher.max_nodes / _NODES_ANSWERED_PER_SECOND
    return max(HEARTBEAT_SECONDS, min(affordable, launcher.node_timeout / 4))


def own_interval(launcher: Launcher) -> float:
    """Late nodes and some others ask often, so that a large job's collector moves as quickly."""
    stride = max(1, launcher.max_nodes // _WATCHFUL_NODES)
    return longest_interval(launcher) if (launcher.first_rank or 0) % stride else HEARTBEAT_SECONDS
