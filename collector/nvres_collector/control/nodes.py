"""The nodes of a job, their roles, and the launch that they are in."""

from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct, field

from nvres.wire import limits
from nvres.wire.nodes import CommandStatus, Launcher, Worker
from nvres.wire.restarts import Starter, StoreAddress
from nvres_collector.control.changes import Part
from nvres_collector.control.index import Index

Role = Literal["active", "spare", "leaving", "retired"]


class Node(Struct, frozen=True, omit_defaults=True):
    """A host's agent. Only one with a launcher starts workers, and has a role."""

    id: str
    host: str
    launcher: Launcher | None = None
    role: Role = "spare"
    place: int = 0
    """Active nodes get their group ranks in this order."""
    barred: tuple[int, ...] = ()
    """Local ranks whose GPU was found bad, or that an operator left out."""
    why: str = ""
    may_return: bool = False
    """It was retired for its silence alone, and becomes a spare if it is heard again."""
    written_off: bool = False
    """Its workers are taken to have exited."""
    seen: int = 0

    @property
    def slots(self) -> tuple[int, ...]:
        """The local ranks that it may use."""
        workers = self.launcher.workers if self.launcher else 0
        return tuple(local_rank for local_rank in range(workers) if local_rank not in self.barred)


class Nodes(Part, frozen=True):
    """The nodes of a job, and the launch that they are in."""

    launcher: Launcher | None = None
    """The first launcher's settings, which hold for the job. None without nvres-run."""
    by_id: dict[str, Node] = field(default_factory=dict)
    launches: int = 0
    master: StoreAddress | None = None
    """MASTER_ADDR and MASTER_PORT of this launch, once the first node has offered a port."""
    incarnations: int = 0
    checkpoint: str = ""
    """The path in the last `LastCheckpoint`, for new workers."""
    excluded: int = 0
    """By how many an operator has lowered the least number of nodes."""
    lost_at: float = 0
    bad_hosts: tuple[str, ...] = ()
    notice: str = ""
    """For the first launcher's log."""
    starter: Starter | None = None
    """What started this generation's ranks, if it can start them again and is not nvres-run."""
    command: CommandStatus | None = None
    rerun: int = 0
    """The last generation for which `nvres exec` was told to run its command again."""
    returns: int = 0
    """How often a node has been put behind the other spares, as when it has come back."""

    def __iter__(self) -> Iterator[Node]:
        return iter(self.by_id.values())

    @property
    def settings(self) -> Launcher:
        assert self.launcher is not None
        return self.launcher

    @property
    def hang_timeout(self) -> float | None:
        chosen_by = self.launcher or self.starter
        return chosen_by.hang_timeout if chosen_by else None

    @property
    def exec_node(self) -> Node | None:
        """The `nvres exec` that runs the job's command. It has no processes of its own to watch."""
        return self.by_id.get(self.starter.id) if self.starter else None

    @property
    def is_under_ray(self) -> bool:
        return self.starter is not None and self.starter.kind == "ray"

    @property
    def has_log(self) -> bool:
        """Whether findings are told in the job's output: it was started through nvres."""
        return bool(self.launcher or self.starter)

    def with_role(self, role: Role) -> list[Node]:
        return sorted(self._by_group.get(role), key=attrgetter("place"))

    def count(self, role: Role) -> int:
        return self._by_group.count(role)

    def first_active(self) -> Node | None:
        return min(self._by_group.get("active"), key=attrgetter("place"), default=None)

    def have_all_met(self) -> bool:
        """Whether all nodes of the first rendezvous have said hello."""
        one = self._by_group.any_of("met")
        size = one.launcher.first_size if one and one.launcher else None
        return size is not None and self._by_group.count("met") >= size

    def room(self) -> int:
        return max(0, self.settings.max_nodes - self.count("active"))

    def has_enough(self, without: int = 0) -> bool:
        least = max(self.settings.min_nodes - self.excluded, 1)
        return self.count("active") - without >= least

    def add(self, name: str, host: str, launcher: Launcher | None, *, is_excluded: bool) -> Node:
        node = Node(name, host, launcher, place=self._last_place + 1)
        self._put("by_id", name, node)
        self._refile(self._by_group, [name])
        if launcher is None:
            return node
        self._log.renew_orders()
        if is_excluded:
            self._update(node, role="retired", why="an operator left this host out")
        elif host in self.bad_hosts:
            self._update(node, role="retired", why="a GPU of this host was found bad")
        elif launcher.first_rank is not None and self.launches == 0 and self.room():
            self._update(node, role="active", place=launcher.first_rank)
            self.choose_master(None)
        return node

    def activate(self, spare: Node, place: int | None = None) -> None:
        if place is None and spare.launcher:
            place = spare.launcher.node_rank
        self._update(spare, role="active", place=spare.place if place is None else place)
        self._change(excluded=max(0, self.excluded - 1))

    def choose_next_spare(self, spare: Node, place: int) -> None:
        """With an active node's place, it comes before other spares and gets that node's ranks."""
        self._update(spare, place=place)

    def stand_by(self, node: Node) -> None:
        """Makes it the last of the spares. It must have no workers."""
        self._change(returns=self.returns + 1)
        self._update(node, role="spare", place=self._last_place)

    def renew_order(self, name: str) -> None:
        self.changed.add(name)
        self._log.renew_orders()

    def note_leaving(self, node: Node, why: str) -> None:
        self._update(node, role="leaving", why=why)

    def retire(self, node: Node, why: str, now: float) -> None:
        if node.role != "spare":
            self._change(lost_at=now)
        self._update(node, role="retired", why=why)

    def note_exclusion(self, node: Node) -> None:
        self._change(excluded=self.excluded + (node.role == "active"))
        self._update(node, may_return=False)

    def write_off(self, node: Node, *, is_silent: bool) -> None:
        may_return = node.role in ("active", "spare") if is_silent else node.may_return
        self._update(node, written_off=True, may_return=may_return)

    def take_back(self, node: Node) -> None:
        self._change(returns=self.returns + 1)
        place = self._last_place
        self._update(node, role="spare", why="", may_return=False, written_off=False, place=place)

    def bar(self, name: str, worker: Worker | None) -> None:
        """No worker is started on that one's GPU again."""
        node = self.by_id.get(name)
        if node and worker and worker.local_rank not in node.barred:
            self._update(node, barred=(*node.barred, worker.local_rank))

    def note_bad_host(self, host: str) -> None:
        self._change(bad_hosts=tuple(sorted({*self.bad_hosts, host})))

    def note_seen(self, node: Node, seen: int) -> None:
        self._update(node, seen=seen)

    def note_checkpoint(self, path: str) -> None:
        self._change(checkpoint=path)

    def note_starter(self, starter: Starter) -> None:
        self._change(starter=starter)

    def note_command(self, status: CommandStatus) -> None:
        self._change(command=status)

    def order_rerun(self, generation: int) -> None:
        self._change_orders(rerun=generation)

    def choose_master(self, address: StoreAddress | None) -> None:
        """With None, the first node is asked for another port."""
        self._change_orders(master=address)

    def begin_launch(self) -> None:
        self._change_orders(launches=self.launches + 1)

    def next_incarnation(self) -> int:
        self._change_orders(incarnations=self.incarnations + 1)
        return self.incarnations

    def announce(self, notice: str) -> None:
        self._change_orders(notice=notice)

    @property
    def _last_place(self) -> int:
        """Nodes that were not in the first rendezvous come behind all that were."""
        return limits.RANKS + len(self.by_id) + self.returns

    def _update(self, node: Node, **fields: Any) -> None:
        if self._log.set(node, ("nodes", "by_id", node.id), fields) and "role" in fields:
            self._refile(self._by_group, [node.id])
            self.changed.add(node.id)
            self._log.renew_orders()

    @cached_property
    def changed(self) -> set[str]:
        """Those whose order has changed. Whoever sends the orders empties it."""
        return set()

    @cached_property
    def _by_group(self) -> Index[str, Node]:
        return Index(lambda: self.by_id, _groups_of_node)


def _groups_of_node(node: Node) -> tuple[str, ...]:
    if node.launcher is None:
        return ()
    return (node.role, "met") if node.launcher.first_size else (node.role,)
