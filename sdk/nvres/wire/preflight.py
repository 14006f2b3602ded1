"""What --preflight asks of a node, and what the node answers."""

from nvres.wire.base import Amount, Count, Line, Message, Name, Port, Record, Seconds

CHECK_SECONDS = 20.0
"""For a host's own checks. Most of it is for starting CUDA and NCCL on every GPU."""
LINK_SECONDS = 4.0
"""For a pair of hosts to connect and run their collectives."""


class Pair(Record, frozen=True):
    """Two hosts that are to run collectives. They meet in a store of the one that leads."""

    number: Count
    """The round. A host is in one pair of each."""
    leads: bool
    address: Name
    port: Port
    gpus: Count = 0
    """How many GPUs each host uses, each with the other's of that index. With none, gloo."""


class Probe(Record, frozen=True):
    """A node runs it once, and answers within `seconds`. Without a pair, it checks itself."""

    seconds: Seconds
    pair: Pair | None = None


class HostChecked(Message, frozen=True):
    problem: Line = ""
    """Why the host is bad."""
    fix: Line = ""
    doubt: Line = ""
    """What could not be found out. It is no failure."""
    warning: Line = ""
    gpus: Count = 0
    address: Name = ""
    """Empty if the host knows only its loopback address."""
    port: Port | None = None
    """That of its store. None if it cannot run collectives."""
    is_hardware: bool = False
    """The problem cannot be one of the job's settings or software."""


class LinkTested(Message, frozen=True):
    """With neither a rate nor a problem, the node was not ready, which says nothing of the link."""

    number: Count
    rate: Amount | None = None
    """Bytes a second in each direction, on the slowest pair of GPUs."""
    problem: Line = ""
    seconds: Seconds = 0
    """How long it took, connecting included."""
    is_wrong: bool = False
    """The problem is a wrong sum."""
    is_ready: bool = True
    """For another round. A failure restarts CUDA and NCCL, and the answer waits while it may."""
