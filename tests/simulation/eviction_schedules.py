"""Seeded schedules with --evict-stragglers. Analysis is played by chance, and names any node."""

from nvres.wire.restarts import Capabilities
from nvres_collector.control.status import Conclusions, SlowHosts, Stragglers
from tests.simulation.moving import MovingWorld

_STEP_SECONDS = 1.0


def new_job(world, kind, max_restarts=None, **options):
    chance = world.random
    nodes, spares, each = chance.choice([(1, 1, 2), (2, 1, 1), (2, 1, 2), (3, 2, 1)])
    launcher = {
        "min_nodes": nodes,
        "max_nodes": nodes,
        "max_restarts": chance.choice([0, 2, 100, 100]) if max_restarts is None else max_restarts,
        "evict_stragglers": True,
    }
    job = kind(world, nodes + spares, each, launcher=launcher, **options)
    job.capabilities = Capabilities(saves_on_request=True)
    world.every(0.7, lambda: _analyse(world))
    return job


def play_without_faults(world, kind, wrapped):
    """Evictions need no --max-restarts, and leave the job its size."""
    world.loss = world.repeats = 0
    job = new_job(world, kind, max_restarts=0, wrapped=wrapped)

    def has_evicted_and_trains():
        generation = max(job.runners, default=0)
        return generation > 0 and job.is_stepping(generation)

    assert world.run(200, until=has_evicted_and_trains), "it never trained after an eviction"
    job.is_done = True
    assert world.run(200, until=lambda: world.state.has_ended), "it never ended"
    assert world.state.lifecycle.outcome.ok, world.state.lifecycle.outcome.summary
    assert len({group.size for group in job.groups.values()}) == 1, "its size changed"
    job.check_journal()
    return "finished"


def _analyse(world):
    core = world.collector
    if isinstance(world, MovingWorld):
        core = world.leader.acts and world.leader.core
    for run in list(core.runs.values()) if core else ():
        state, chance = run.job.state, world.random
        held_back = (state.nodes.by_id[name] for name in state.evictions.held_back)
        assert all(node.role == "retired" for node in held_back), "an evicted node takes part"
        active = run.job.members.active()
        slow = chance.sample(active, min(len(active), chance.choice([0, 1, 1, 2])))
        ranks = {member.node: (member.active_rank,) for member in slow}
        found = Stragglers(
            state.lifecycle.generation,
            _STEP_SECONDS * chance.choice([0.7, 1]),
            is_settled=world.flip(),
            slow_ranks=frozenset(m.active_rank for m in chance.choice([active] * 9 + [slow])),
            choices=(SlowHosts(ranks, 0.3, lost_seconds=1000),) if ranks else (),
        )
        findings = state.timeline.open_findings
        core.conclude(Conclusions(state.run, _STEP_SECONDS, findings, found), world.now)
