"""Seeded schedules of faults. `python -m tests.simulation.schedules FIRST LAST` runs many."""

import sys
import traceback
from collections import Counter
from functools import partial

from nvres.inprocess import Compose
from nvres.inprocess import rank_assignment as policies
from tests.simulation import eviction_schedules, moving_schedules
from tests.simulation.gpu_job import GpuJob
from tests.simulation.job import Job
from tests.simulation.moving import MovingWorld
from tests.simulation.world import World

_STORM_SECONDS = 10
_SECONDS_TO_SETTLE = 200
_GOOD_REASONS_TO_STOP = (
    "--max-restarts",
    "--nnodes",
    "barrier_timeout",
    "leaves none",
    "no rank is left",
    "nothing was heard",
    "it was given up",
    "stopped by SIGTERM",
    "only a rank_assignment",
)


def _assignment(chance):
    by_host = policies.FilterCountGroupedByKey(lambda s: str(s.initial_rank // 2), lambda n: n >= 2)
    layers = [policies.Layer(max_ranks=3, flag=policies.LayerFlag.RESERVE)]
    return chance.choice(
        [
            None,
            policies.FillGaps(),
            Compose(policies.MaxActiveWorldSize(2), policies.ShiftRanks()),
            Compose(policies.ActiveWorldSizeDivisibleBy(2), policies.FillGaps()),
            Compose(policies.ShiftRanks(), by_host),
            policies.Tree(layers),
            lambda ctx: policies.ShiftRanks()(ctx),
        ]
    )


def is_on_gpus(seed):
    return seed % 20 == 10 or seed % 10 in (1, 4, 6, 9)


def is_moving(seed):
    return seed % 10 in (3, 7) or seed % 20 == 9


def is_evicting(seed):
    return seed % 20 in (2, 6, 13)


def _job(world, on_gpus, evicts):
    chance, kind = world.random, Job
    if on_gpus:
        shares, calls = chance.choice([0, 0.05, 0.2]), chance.choice([1, 1, 2])
        kind = partial(GpuJob, save_share=shares, calls=calls)
    if evicts:
        wrapped = on_gpus or world.flip()
        return eviction_schedules.new_job(
            world, kind, assignment=_assignment(chance), wrapped=wrapped
        )
    if isinstance(world, MovingWorld):
        world.lost_answers = chance.choice([0, 0, 0.3])
        wrapped = on_gpus or chance.random() < 0.7
        return moving_schedules.new_job(
            world, kind, assignment=_assignment(chance), wrapped=wrapped
        )
    hosts, each = chance.choice([(2, 1), (1, 3), (2, 2), (3, 1)])
    if chance.random() < 0.6:
        return kind(world, hosts, each, _assignment(chance))
    least = chance.randint(1, hosts)
    launcher = {
        "min_nodes": least,
        "max_nodes": chance.randint(least, hosts),
        "max_restarts": chance.choice([0, 2, 100, 100]),
    }
    assignment, wrapped = _assignment(chance), on_gpus or chance.random() < 0.7
    return kind(world, hosts, each, assignment, launcher=launcher, wrapped=wrapped)


def _for_a_while(world, clients, state):
    for client in clients:
        setattr(client, state, True)
        if state == "cut" and world.flip():
            client.disconnect()
    seconds = world.random.choice([0.5, 3, 15])
    world.after(seconds, lambda: [setattr(client, state, False) for client in clients])


def _order(job):
    chance = job.world.random
    state = job.world.state
    options = chance.choice(
        [
            {},
            {"when": "checkpoint"},
            {
                "exclude_ranks": (chance.randrange(3),),
                "generation": state.lifecycle.generation if state else 0,
            },
            {"exclude_hosts": (chance.choice(job.nodes).hello.host,)},
        ]
    )
    job.order_restart(**options)


def _strike(job):
    world, chance = job.world, job.world.random
    if not (living := job.living()):
        return
    if isinstance(world, MovingWorld) and chance.random() < 0.6:
        chance.choice(moving_schedules.strikes(job))()
        return
    rank = chance.choice(living)
    host = [rank.node, *rank.node.ranks.values()]
    chance.choice(
        [
            rank.raise_,
            rank.raise_,
            rank.raise_alarm,
            lambda: rank.exit(-9),
            lambda: setattr(rank, "hung", rank.in_function),
            lambda: _for_a_while(world, [rank], "frozen"),
            lambda: _for_a_while(world, [rank], "cut"),
            lambda: _for_a_while(world, host, "cut"),
            rank.node.die,
            rank.node.replace_agent,
            lambda: world.crash_collector(chance.uniform(0.1, 4)),
            lambda: setattr(world, "crash_at_next_decision", True),
            lambda: _order(job),
            lambda: _order(job),
            *(_strikes_on_gpus(job, rank) if isinstance(job, GpuJob) else ()),
        ]
    )()


def _strikes_on_gpus(job, rank):
    chance = job.world.random
    leave = partial(rank.leave, chance.choice([None, "rank", "job"]))
    strikes = [rank.hang_gpu, leave, *[partial(_restart_during_a_save, job, rank)] * 4]
    if rank.node.hello.launcher:  # Which cannot go on without the journal.
        signalled = chance.choice([[rank.node], job.nodes])
        return [*strikes, lambda: [node.signal() for node in signalled]]
    return [*strikes, partial(job.lose_journal, chance.uniform(0.1, 4))]


def _restart_during_a_save(job, rank):
    """An open gate makes the first phase last, so that other faults can fall into it."""
    if not rank.trains:
        return
    chance = job.world.random
    rank.begin_any_save()
    if job.world.flip():
        chance.choice(job.living()).raise_()
    else:
        left_out = chance.choice([rank, *job.living()]).status.placement
        ranks = () if not left_out or left_out.active_rank is None else (left_out.active_rank,)
        job.order_restart(exclude_ranks=ranks, generation=rank.generation)


def _trouble_the_monitor(job):
    world, chance = job.world, job.world.random
    node = chance.choice(job.nodes)
    everyone = [*job.nodes, *job.ranks]
    clients = chance.choice([[chance.choice(job.ranks)], [node, *node.ranks.values()], everyone])
    if world.flip():
        _for_a_while(world, clients, "cut")
    else:
        world.crash_collector(chance.uniform(0.1, 15))


def _play_harmless(world, job):
    """Whatever happens between a healthy job and its collector, the job is left alone."""
    assert world.run(100, until=lambda: job.is_stepping(0)), "it never ran"
    world.run(2)
    for _ in range(world.random.randint(1, 4)):
        world.after(world.random.random() * _STORM_SECONDS, _trouble_the_monitor, job)
    world.run(3 * _STORM_SECONDS)
    assert job.is_stepping(0), "a healthy job was harmed"
    job.check_journal()
    return "unharmed"


def play(seed, world=None):
    """Raises if a check fails. Returns how the job ended."""
    world = world or (MovingWorld if is_moving(seed) else World)(seed)
    chance = world.random
    world.loss, world.repeats = chance.choice([0, 0.02, 0.15]), chance.choice([0, 0.2])
    world.delay = chance.choice([0.01, 0.3, 1])
    if seed % 10 == 0:
        return _play_harmless(world, GpuJob(world) if is_on_gpus(seed) else Job(world))
    if seed % 50 == 3:
        return moving_schedules.play_loss_of_first_node(world, wrapped=world.flip())
    if seed % 100 == 2:
        return eviction_schedules.play_without_faults(world, Job, wrapped=world.flip())
    job = _job(world, is_on_gpus(seed), is_evicting(seed))
    moment = 0
    for _ in range(chance.randint(1, 7)):
        # Half of the faults come hard on the heels of another.
        moment = moment + chance.random() / 5 if world.flip() else chance.random() * _STORM_SECONDS
        world.after(moment, _strike, job)
    first_call = chance.uniform(0.6, 1.2) * _STORM_SECONDS
    if isinstance(job, GpuJob) and job.calls > 1:
        first_call /= 4
    world.after(first_call, setattr, job, "is_done", True)
    world.run(_STORM_SECONDS + 1)
    world.loss = world.repeats = world.delay = 0
    world.crash_at_next_decision = False

    for _ in range(_SECONDS_TO_SETTLE):
        if (state := world.state) and state.has_ended:
            break
        if not state and not job.living() and not any(node.alive for node in job.nodes):
            return "never heard of"
        if why := isinstance(world, MovingWorld) and moving_schedules.why_it_cannot_go_on(job):
            return why
        world.run(1)
    else:
        assert not state and not job.living(), "it neither runs nor ends"
        return "never heard of"
    job.check_journal()
    if isinstance(job, GpuJob):
        job.check_gates()
    return _judge(job, state)


def _judge(job, state):
    if state.lifecycle.outcome.ok:
        assert job.returned or any(rank.exits_with_0 for rank in job.ranks), (
            "it finished, and no rank had"
        )
        return "finished"
    summary = state.lifecycle.outcome.summary
    if "disagree on their numbers" in summary and not job.has_journal:
        # Only the journal knew it, if the job had shrunk and its ranks were between two runs.
        return "stopped: its numbering went with the journal"
    if "has a gap" in summary and job.world.may_have_gap:
        return "stopped: the log had a gap"
    if "killed by" in summary and not state.restarts.recovery and job.returned:
        return "killed on its way out"
    if "The job stopped because" in summary or not state.restarts.recovery:
        reasons = [reason for reason in _GOOD_REASONS_TO_STOP if reason in summary]
        assert reasons, summary
        return f"stopped: {reasons[0]}"
    return "lost all ranks"


if __name__ == "__main__":
    endings = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            endings[play(seed)] += 1
        except Exception as error:
            endings["FAILED"] += 1
            where = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {error!r} in {where.name}", flush=True)
    print(dict(endings))
    sys.exit(bool(endings["FAILED"]))
