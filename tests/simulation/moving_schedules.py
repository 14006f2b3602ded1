"""Seeded schedules in which collectors are lost, paused and cut off, and the store fails."""

from tests.simulation.job import Job

_SPANS = (0.5, 3, 6, 15, 30)


def new_job(world, kind=Job, **options):
    chance = world.random
    world.store_is_on_network, world.store_hangs = world.flip(), world.flip()
    hosts, each = chance.choice([(2, 1), (3, 1), (3, 1), (4, 1), (3, 2)])
    least = chance.randint(1, hosts)
    launcher = {
        "min_nodes": least,
        "max_nodes": chance.randint(max(least, 2), hosts),
        "max_restarts": chance.choice([1, 2, 100, 100]),
    }
    return kind(world, hosts, each, launcher=launcher, **options)


def split(job, nodes, seconds, side=None):
    """From the rest. The store is on the rest's side, unless it has a network of its own."""
    side = side or job.world.random.randint(1, 2)
    for node in nodes:
        node.side = side
    job.world.after(seconds, lambda: [setattr(node, "side", 0) for node in nodes])


def pause_host(job, node, seconds):
    for server in job.world.servers.values():
        if server.node is node:
            server.pause(seconds)
    clients = [node, *node.ranks.values()]
    for client in clients:
        client.frozen = True
    job.world.after(seconds, lambda: [setattr(client, "frozen", False) for client in clients])


def cut_store(job, nodes, seconds):
    for node in nodes:
        node.store_is_cut = True
    job.world.after(seconds, lambda: [setattr(node, "store_is_cut", False) for node in nodes])


def _fill_store(world, seconds):
    world.store_is_full = True
    world.after(seconds, setattr, world, "store_is_full", False)


def strikes(job):
    world, chance = job.world, job.world.random
    leader, seconds = world.leader, chance.choice(_SPANS)
    some = chance.sample(job.nodes, chance.randint(1, len(job.nodes) - 1))
    return [
        leader.node.die,
        leader.node.die,
        lambda: split(job, [leader.node], seconds),
        lambda: split(job, some, seconds),
        lambda: split(job, some, 30),
        lambda: leader.pause(seconds),
        lambda: _pause_in_a_decision(job, leader, seconds),
        lambda: _pause_in_a_decision(job, leader, 6),
        lambda: pause_host(job, chance.choice([leader.node, *some]), seconds),
        lambda: cut_store(job, chance.choice([[leader.node], some, job.nodes]), seconds),
        lambda: cut_store(job, [leader.node], 30),
        lambda: _fill_store(world, seconds),
    ]


def _pause_in_a_decision(job, server, seconds):
    server.pauses_in = job.world.random.randrange(4), seconds
    if living := job.living():
        job.world.random.choice(living).raise_()


def play_loss_of_first_node(world, wrapped):
    """With spares and a store, the job outlives its collector's host, and then the next one."""
    chance, losses = world.random, world.random.choice([1, 1, 2])
    world.store_is_on_network, world.store_hangs = world.flip(), world.flip()
    launcher = {"min_nodes": 3, "max_nodes": 3, "max_restarts": 10}
    job = Job(world, 3 + losses, 1, launcher=launcher, wrapped=wrapped)
    world.loss = world.repeats = 0
    world.delay = 0.01

    def trains():
        ranks = job.runners[generation := max(job.runners)].values()
        sides = {rank.node.side for rank in ranks}
        return job.is_stepping(generation) and sides == {0} and all(r.steps for r in ranks)

    assert world.run(100, until=lambda: job.runners and trains()), "it never ran"
    for loss in range(1, losses + 1):
        if world.flip():
            chance.choice(
                [rank for rank in job.living() if rank.node.side == 0] or job.ranks
            ).raise_()
            world.run(chance.random() / 3)
        lost = world.leader
        lost.node.die() if world.flip() else split(job, [lost.node], 1000, loss)
        assert world.run(8, lambda lost=lost: world.leader is not lost), "no successor came"
        world.run(chance.choice([0, 1, 20]))
    assert world.run(60, until=trains), "the job did not outlive its first node"
    job.check_journal()
    return "outlived its first node"


def why_it_cannot_go_on(job):
    """The ways in which a job may be left without a collector, once all hosts are in reach."""
    world, leader = job.world, job.world.leader
    nodes = [node for node in job.nodes if node.alive]
    if not nodes:
        return "all of its nodes are gone"
    if (leader.alive and leader.node.alive) or any(n.side or n.store_is_cut for n in nodes):
        return None
    given_up = {node.id for node in world.state.nodes if node.written_off} if world.state else ()
    heirs = [node for node in nodes if node.hello.run and node.hello.node not in given_up]
    if leader.node.alive or any(node.claim < leader.claim for node in heirs):
        return None
    if all(node.is_pinned for node in heirs):
        return "lost its collector while the store was away" if heirs else "has no heir"
    return None
