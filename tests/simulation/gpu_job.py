"""A simulated job on GPUs, and the rules of the abort in two phases."""

from tests.simulation.gpu_rank import GpuRank
from tests.simulation.job import Job


class GpuJob(Job):
    rank_type = GpuRank

    def __init__(self, world, *shape, save_share=0, calls=1, **options):
        """`save_share` is the chance that a rank saves after a step."""
        self.save_share, self.calls = save_share, calls
        self.excused = set()
        """Ranks that took in garbage, by the one exception to the rule."""
        self._first_call_ended, self._ended = None, set()
        super().__init__(world, *shape, **options)
        world.on_save, world.measures_silences = self._check_who_is_ended, True

    @property
    def cut_generations(self):
        return {generation for generation, group in self.groups.items() if group.is_cut}

    def is_whole(self, generation):
        """Whether all ranks would join a save's collective."""
        peers = self.runners[generation].values()
        return all(p.acts and not (p.hung or p.gpu_hangs or p.awaits_cut) for p in peers)

    def is_called_again(self, finished):
        if self.calls > 1 and self._first_call_ended is None:
            self._first_call_ended, self.is_done = finished, False
            self.world.after(5, setattr, self, "is_done", True)
        return self.calls > 1 and finished == self._first_call_ended

    def began(self, process, *place):
        assert process not in self.excused, "a rank that took in garbage ran again"
        return super().began(process, *place)

    def cut(self, generation):
        if not (group := self.groups[generation]).is_cut:
            group.is_cut = True
            for rank in group.ranks.values():
                self.world.after(0, rank.think)

    def take_garbage(self, rank, what):
        """No update or save takes in garbage, unless its rank was given up for lost.

        A rank may be given up only after its host has been cut off from the collector for
        heartbeat_timeout. A collector that has lost its journal knows no host for a rank that it
        has not heard, so there the rank's own silence counts.
        """
        if rank in self.excused:
            return
        world, patience = self.world, self.policy.timeouts.heartbeat
        member = self._member(state := world.latest_state, rank)
        is_given_up = member is None or member.out or member.exited
        was_unheard = member is None or member.started >= state.started + patience
        silent = rank if was_unheard and state.predecessor else rank.node
        assert is_given_up and world.longest_silence(silent) >= patience, (
            f"{what} took in garbage on rank {rank.hello.initial_rank} in {rank.generation}"
        )
        self.excused.add(rank)

    def check_gates(self):
        """After the job's end."""

        def all_are_out():
            return not any(rank.awaits_cut and not rank.gpu_hangs for rank in self.ranks)

        seconds = 2 * self.policy.timeouts.barrier
        assert all_are_out() or self.world.run(seconds, all_are_out), "a rank waits at its gate"

    def _check_who_is_ended(self, state):
        """A healthy rank that waits at its gate is not ended for that."""
        for rank in self.ranks:
            if not rank.awaits_cut or not (member := self._member(state, rank)):
                continue
            # Launchers also end workers to start them anew, and with their node or their job.
            ended = member.out == "lost" if state.nodes.launcher else member.ending
            if ended and state.lifecycle.phase != "ended" and rank not in self._ended:
                assert self._is_suspect(rank), f"a healthy rank was ended: {member.why}"
        self._ended = {
            rank
            for rank in self.ranks
            if (member := self._member(state, rank)) and (member.ending or member.out == "lost")
        }

    def _is_suspect(self, rank):
        silence = max(map(self.world.longest_silence, (rank, rank.node)))
        return silence >= 3 or rank.hung or rank.gpu_hangs or rank.has_failed or rank.node.leaving

    def _member(self, state, rank):
        member = state.members.get(rank.hello.initial_rank)
        return member if member and member.incarnation == rank.hello.incarnation else None
