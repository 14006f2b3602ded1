"""A large job's restart takes the fewest messages, and what was put off is made up for."""

from collections import Counter

from nvres.wire.restarts import Fault, Hello, Order
from nvres.wire.session import Ack, JobRef
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import Send
from nvres_tui.demo.simulated_ranks import Cluster, SimulatedRank

SIZE = 1024


def test_a_pulse_that_crossed_the_order_is_not_answered_but_a_later_one_is():
    core, cluster, job = Collector("c", 0, standalone=True), Cluster(SIZE, 1), JobRef("key", "job")
    ranks = {
        b"%d" % n: SimulatedRank(
            Hello(
                job=job, host="h", node="n", incarnation=n, initial_rank=n, world_size=SIZE, pid=1
            ),
            cluster,
        )
        for n in range(SIZE)
    }

    def answers(packets, now):
        for peer, packet in packets:
            core.receive(peer, packet, now, may_control=True)
        sends = (action for action in core.flush() if isinstance(action, Send))
        return [(peer, send.message) for send in sends for peer in send.peers]

    def pulses(now):
        return [(peer, packet) for peer, rank in ranks.items() for packet in rank.tick(now)]

    packets = pulses(0)
    while packets:
        packets = [(peer, p) for peer, m in answers(packets, 0) for p in ranks[peer].receive(m, 0)]

    ranks[b"0"].outbox.add(Fault(0, "exception", "injected"))
    (fault,) = ranks[b"0"].outbox.due()
    lost = answers([(b"0", fault)], 3)
    assert Counter(message.action for _, message in lost) == {"gather": SIZE}
    assert answers(pulses(3.1), 3.1) == []
    assert Counter(type(message) for _, message in answers(pulses(5), 5)) == {
        Order: SIZE,
        Ack: SIZE,
    }
