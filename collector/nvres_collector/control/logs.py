"""Relays requests for ranks' output to their agents, and notes output that was lost."""

from collections import Counter

from nvres.wire import logs
from nvres.wire.logs import ChooseLogs, ChosenLogs, ChosenRank, GetLogs, Logs, Output, OutputWanted
from nvres.wire.session import Refused
from nvres.wire.views import Restart
from nvres_collector.control.job import Job
from nvres_collector.control.last_lines import MOST_DEAD
from nvres_collector.control.members import Member

NOT_SHARED = (
    "this key is view-only, and the job does not share its output; start the job with "
    "--share-logs, or use the key that `nvres key` prints"
)
_MOST_SHOWN = 8
_MOST_BLAMED_SHOWN = 3
_LOSS_SECONDS = 30.0
"""Between two events about lost output. A shared disk that is full strikes every host at once."""
_PIECES_PER_SECOND = 25
"""For one host. Its agent has an allowance of messages, and needs the rest for the job."""


class LogRelay:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._second = 0
        self._asked: Counter[str] = Counter()
        """By node, in that second."""
        self._next_loss_at = 0.0

    def answer(self, peer: bytes, request: logs.Request) -> int:
        """Returns how many messages the request counts as."""
        job = self._job
        if isinstance(request, ChooseLogs):
            job.send([peer], _choose(job, request.rank))
            return 4 + len(job.members) // 200
        member = job.members.get(request.initial_rank)
        node = job.nodes.by_id.get(member.node) if member else None
        agent = job.contact.of(node).peer if node and job.contact.reaches(node) else None
        if node is None or agent is None or job.phase.is_final:
            job.send([peer], self._logs(request, None, _why_unreachable(job, member)))
        elif self._is_busy(node.id):
            job.send([peer], Refused("too many are reading that host's output", retry=True))
        else:
            job.send([agent], OutputWanted(peer, request))
        return 4

    def note_loss(self, host: str, lost: logs.OutputLost) -> None:
        job, text = self._job, f"on {host}, {lost.text}"
        if job.now >= self._next_loss_at:
            self._next_loss_at = job.now + _LOSS_SECONDS
            job.record("job", text)
            if job.nodes.launcher is None:  # Only under nvres-run does an agent have a stderr.
                job.state.timeline.say(text, job.now)

    def hear(self, output: Output) -> None:
        job, request = self._job, output.wanted.request
        problem = "" if output.piece else _why_none(job, job.members.get(request.initial_rank))
        job.send([output.wanted.peer], self._logs(request, output.piece, problem))

    def _logs(self, request: GetLogs, piece: logs.Piece | None, problem: str) -> Logs:
        job, rank, kept = self._job, request.initial_rank, piece.kept if piece else ()
        member = job.members.get(rank)
        recorded = {
            each.incarnation: each
            for record in _records(job)
            for each in record.last_lines
            if each.initial_rank == rank and each.incarnation not in kept
        }
        dead = tuple(recorded.values())[-MOST_DEAD:]
        return Logs(member.host if member else "", piece, problem, dead, job.phase.is_final)

    def _is_busy(self, node: str) -> bool:
        if self._second != (second := int(self._job.now)):
            self._second = second
            self._asked.clear()
        self._asked[node] += 1
        return self._asked[node] > _PIECES_PER_SECOND


def _choose(job: Job, rank: int | None) -> ChosenLogs | Refused:
    members = job.members
    if not len(members):
        return Refused("no rank has started yet; try again in a moment")
    if rank is not None:
        # After the job has shrunk, the number is both a dead rank's and its successor's.
        named = (member for member in members if member.label == rank)
        chosen = sorted(named, key=lambda member: member.out is None)
    elif len(members) <= _MOST_SHOWN:
        chosen = sorted(members, key=lambda member: member.label)
    else:
        causes = (record.ranks for record in _records(job)[-1:])
        found = (finding.ranks for finding in job.state.timeline.open_findings.findings)
        blamed = [rank for ranks in (*causes, *found) for rank in ranks[:_MOST_BLAMED_SHOWN]]
        wanted = {0, *blamed[: _MOST_SHOWN - 1]}
        chosen = sorted((m for m in members if m.label in wanted), key=lambda m: m.label)
    if not chosen:
        return Refused(f"the job has no rank {rank or 0}; see `nvres status`")
    return ChosenLogs(tuple(ChosenRank(m.initial_rank, m.label) for m in chosen), len(members))


def _why_unreachable(job: Job, member: Member | None) -> str:
    if job.phase.is_final:
        return "the job has ended, and only the last lines of ranks that died are kept"
    if member is None or not job.nodes.has_log:
        return _why_none(job, member)
    return f"the agent on {member.host} does not answer"


def _why_none(job: Job, member: Member | None) -> str:
    if member is None:
        return "it has not started yet"
    if job.nodes.is_under_ray:
        return "Ray keeps its workers' output; see `ray logs`"
    if not job.nodes.has_log:
        return "output is kept only in jobs that nvres-run or `nvres exec` has started"
    return f"{member.host} has none: the rank has yet to start, or the job runs with --no-logs"


def _records(job: Job) -> list[Restart]:
    recovery = job.restarts.recovery
    return job.restarts.history + ([recovery.record] if recovery and not recovery.begun else [])
