"""What the launcher and its keeper say over the pipe between them."""

from dataclasses import dataclass
from signal import Signals

from nvres.launch.worker.program import Program
from nvres.wire.address import Address
from nvres.wire.nodes import NodeHello


@dataclass(frozen=True)
class Prepare:
    """The first request."""

    environment: dict[str, str]
    """What all workers of this node have in common."""
    program: Program
    preload: tuple[str, ...] | None
    """Modules to import besides torch. None if each worker is to be a new interpreter."""
    stopping: tuple[Signals, ...]


@dataclass(frozen=True)
class Start:
    incarnation: int
    program: Program
    environment: dict[str, str]
    stdout: str = ""
    stderr: str = ""
    cpus: frozenset[int] | None = None


@dataclass(frozen=True)
class End:
    """The signal is sent once. A later request moves the deadline."""

    incarnation: int
    signal: Signals
    grace: float


@dataclass(frozen=True)
class Forward:
    signal: Signals


@dataclass(frozen=True)
class Will:
    """Whom to tell if the launcher dies. One without a hello revokes it."""

    hello: NodeHello | None = None
    collector: Address | None = None


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Started:
    incarnation: int
    pid: int


@dataclass(frozen=True)
class Ended:
    incarnation: int
    code: int | None
    problem: str = ""
    """Why there is no code."""


Request = Prepare | Start | End | Forward | Will
News = Ready | Started | Ended
