"""What each launcher should be doing, read off the job's state."""

from msgspec.structs import replace

from nvres.wire.nodes import NodeOrder
from nvres_collector.control.job import Job
from nvres_collector.control.launchers import fleet, launching
from nvres_collector.control.state import Member, Node


class Orders:
    """For one moment of a job. What all nodes' orders share is worked out once."""

    def __init__(self, job: Job, blank: NodeOrder) -> None:
        self._job, self._blank = job, blank
        self._port_owner = launching.port_owner(job)
        self._speaker = next(iter(fleet.nodes(job, "active")), None)

    def of(self, node: Node, members: list[Member]) -> NodeOrder:
        """`members` are those on the node that have not exited."""
        state = self._job.state
        assert node.launcher is not None
        return replace(
            self._blank,
            workers=tuple(m.worker for m in members if m.worker and not m.ending),
            ending=tuple(m.incarnation for m in members if m.ending),
            grace=node.launcher.shutdown_timeout if self._job.over else self._blank.grace,
            offer_port=state.launches + 1 if node is self._port_owner else None,
            notice=self._notice(node),
        )

    def _notice(self, node: Node) -> str:
        if node.role == "retired":
            # It stays, because a scheduler may end the whole job when one of its tasks exits.
            return f"this node is out of the job, and stands by until its end: {node.why}"
        if node.role == "spare" and self._job.state.launches:
            return "this node stands by as a spare"
        return self._job.state.notice if node is self._speaker else ""
