from nvres.wire.session import Ack
from nvres_collector.server.loop import next_pace
from tests.simulation.job import Job
from tests.simulation.world import World


def test_the_pace_slows_under_load_holds_in_between_and_recovers():
    paces = [0.0]
    for busy_share in (0.5, 0.8, 0.8, 0.5, 0.1, 0.1):
        paces.append(next_pace(paces[-1], busy_share))
    assert paces[1:] == [0, 1.5, 2.25, 2.25, 1.5, 0]
    assert next_pace(10, 1.0) == 10


def test_ranks_are_told_the_pace_and_its_end():
    world, told = World(0), []
    rank = Job(world).ranks[0]
    world.run(5)
    rank.arrive = lambda peer, message: told.append(message)
    for pace in (2.25, 0):
        world.collector.pace = pace
        world.run(4)
    assert [message.pace for message in told if isinstance(message, Ack)] == [2.25, 0]
