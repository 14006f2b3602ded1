"""Jobs whose ranks someone else starts again: the command of an `nvres exec`, or Ray Train.

The collector names no workers for these. It waits in the phase "launching", and the first rank of
the next attempt to say hello begins the new generation.
"""

from collections.abc import Callable

from nvres.wire.nodes import CommandStatus, Exited, Leaving
from nvres.wire.restarts import Hello
from nvres_collector.control.members import Member
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.restarts import Trouble

EXEC_IS_AWAY = "its `nvres exec` does not answer; that has to run on the host of rank 0"
_SECONDS_TO_ANSWER = 10.0


class RerunHandler:
    def __init__(self, protocol: RestartProtocol) -> None:
        self._job, self._protocol = protocol.job, protocol
        self._maybe_lingering: list[Member] = []

    def hear(self, body: object) -> None:
        """What `nvres exec` says."""
        job = self._job
        if isinstance(body, Leaving):
            self._protocol.stop(body.reason, signalled=True)
        elif isinstance(body, CommandStatus):
            job.nodes.note_command(body)
            if body.code and job.members.count("live") and not job.restarts.recovery:
                # The ranks' own news may be on its way, and then takes the place of this.
                self._protocol.restart(Trouble("died", _how_it_ended(body), doubtful=True))

    def launch(self) -> None:
        """Has the old ranks ended, and then the command run again."""
        job, protocol, command = self._job, self._protocol, self._job.nodes.command
        if job.nodes.is_under_ray:
            return
        if problem := job.why_no_new_processes() or self._why_unreachable():
            protocol.stop(problem)
        elif command is None:
            return
        elif command.generation == job.generation and command.code is not None:
            protocol.stop(f"{_how_it_ended(command)} before any rank came")
        elif job.nodes.rerun != job.generation:
            protocol.end_old_workers()
            if self._old_ranks_are_gone():
                protocol.announce_restart("running the command again")
                job.nodes.order_rerun(job.generation)

    def is_next_attempt(self, hello: Hello) -> bool:
        job, old, new = self._job, self._job.nodes.starter, hello.starter
        if not (old and new and old.id == new.id and old.attempt != new.attempt):
            return False
        return job.phase.launches or (job.nodes.is_under_ray and job.lifecycle.can("restart_all"))

    def begin_attempt(self, hello: Hello, before_restart: Callable[[], None]) -> None:
        """Calls back just before all that was heard from the old ranks is forgotten."""
        job = self._job
        assert hello.starter
        if not job.phase.launches:
            self._protocol.restart(Trouble("membership", "Ray has started new workers"))
        self._protocol.settle_cause()
        before_restart()
        for member in job.members:
            job.contact.forget(member)
        job.members.start_over([], hello.world_size)
        job.nodes.note_starter(hello.starter)
        self._protocol.start_workers()

    def _why_unreachable(self) -> str | None:
        job, node = self._job, self._job.nodes.exec_node
        if (job.contact.silence(node) if node else job.seconds_in_phase) < _SECONDS_TO_ANSWER:
            return None
        return EXEC_IS_AWAY

    def _old_ranks_are_gone(self) -> bool:
        """Where no agent reports an exit, ending the command has to do."""
        job = self._job

        def lingers(member: Member) -> bool:
            return not member.exited and (not member.ending or job.contact.reaches_node_of(member))

        if job.restarts.recovery and job.restarts.recovery.needs_inquiry:
            return False
        return not job.members.is_any(lingers, self._maybe_lingering)


def _how_it_ended(command: CommandStatus) -> str:
    was = "was " if (command.code or 0) < 0 else ""
    return f"the command {was}{Exited(0, command.code).in_words()}"
