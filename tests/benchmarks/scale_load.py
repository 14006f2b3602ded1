"""A large simulated job in several processes, since one may not have a socket for each host."""

import gc
import math
import multiprocessing
import secrets
import time
from functools import cache

from msgspec.structs import replace

from nvres.wire import batches, codec
from nvres.wire.merged import MergedEvents, MergedPulses
from nvres.wire.restarts import Fault
from nvres_tui.demo.simulated_ranks import GPUS_PER_HOST, Cluster, reserve_descriptors
from nvres_tui.demo.simulation import SimulatedJob

HEALTHY_STEP = 1 / 1.44
"""The straggler makes it a second."""


class Part(SimulatedJob):
    """The hosts of one process. Each public method is a command that `Load` can give."""

    def __init__(self, address, cluster, name, key, ranks):
        super().__init__(address, cluster, name, key=key, part=ranks)
        self._cluster, self._reports = cluster, 0
        self._answers, self._put_off, self._not_told = {}, [], set()

    def wait_until_running(self, generation):
        waiting = [rank.protocol for host in self.hosts for rank in host.ranks.values()]

        def all_run():
            while waiting and waiting[-1].status.generation == generation:
                if waiting[-1].status.stage != "running":
                    break
                waiting.pop()
            return not waiting

        self.run(until=all_run)

    def progress(self):
        """How many reports its hosts have sent, their slowest pace, and their last step's index."""
        pace = max(rank.pace for host in self.hosts for rank in host.ranks.values())
        return self._reports, pace, self._cluster.steps(time.monotonic()) - 1

    def hang(self, rank):
        self._cluster.hang(rank, time.monotonic())

    def rehearse(self):
        """Works out the answers to the next order to gather, and puts off reading that order.

        Real hosts answer all at once. If these took their turns on the collector's own cores, the
        figure would mostly be the steady load of the seconds that they took.
        """
        for connection in self._connections.values():
            ranks = (each for host in connection.hosts for each in host.ranks.items())
            answers = [(link_id, ready_again(rank)) for link_id, rank in ranks]
            self._answers[connection.socket] = list(batches.merge_alike(answers))
        self._not_told = set(self._answers)

    def wait_until_told(self):
        self.run(until=lambda: not self._not_told)

    def catch_up(self):
        """The ranks read what was put off, and have to answer just as was said for them."""
        answers, self._answers = self._answers, {}
        while self._put_off:
            for connection, frame in self._put_off[:500]:
                # They may also repeat an earlier answer, if that is not acknowledged yet.
                if events := events_in(self._deliver(connection, frame)):
                    assert all(said in events for said in events_in(answers[connection.socket]))
            del self._put_off[:500]
            self.run(until=iter([False, True]).__next__)

    def fail(self, *, for_good=False):
        """Its last rank raises. `for_good`, the job has to go on without that rank's host."""
        connection = list(self._connections.values())[-1]
        host, packets = connection.hosts[-1], []
        for link_id, rank in list(host.ranks.items())[0 if for_good else -1 :]:
            generation = rank.protocol.status.generation
            ends = "rank" if for_good else None
            rank.outbox.add(Fault(generation, "exception", "injected", ends=ends))
            packets += [(link_id, packet) for packet in rank.outbox.due()]
        if self._answers:
            answers = [(link_id, ready_again(rank)) for link_id, rank in host.ranks.items()]
            self._answers[connection.socket] = list(batches.merge_alike(answers))
        self._exchange(connection, host.merge(packets))
        if for_good:
            self.hosts.remove(host)

    def _deliver(self, connection, frame):
        if (answers := self._answers.get(connection.socket)) is None:
            return super()._deliver(connection, frame)
        self._put_off.append((connection, frame))
        actions = {action_in(inner) for _, inner in batches.unpack_deliveries(frame)}
        if "run" in actions:
            self._not_told.discard(connection.socket)
        return answers if "gather" in actions else []

    def _exchange(self, connection, entries):
        self._reports += bool(entries) and isinstance(entries[0][1], MergedPulses)
        super()._exchange(connection, entries)


def ready_again(rank):
    status = rank.protocol.status
    ready = replace(status, stage="ready", generation=status.generation + 1)
    return rank.outbox.wrap(ready, rank.outbox.wrap(ready).sent + 1)


def events_in(entries):
    merged = (each for each in entries if isinstance(each[1], MergedEvents))
    return [(senders, replace(events, acked=())) for senders, events in merged]


@cache
def action_in(frame):
    return getattr(codec.decode_answer(frame), "action", None)


def serve(commands, address, size, *part):
    with Part(address, Cluster(size, HEALTHY_STEP), *part) as job:
        gc.disable()
        while True:
            job.run(until=commands.poll)
            name, arguments, options = commands.recv()
            commands.send(getattr(job, name)(*arguments, **options))


class Load:
    def __init__(self, address, size, name="scale"):
        self.hosts, self.generation = math.ceil(size / GPUS_PER_HOST), 0
        each = math.ceil(self.hosts / math.ceil(self.hosts / reserve_descriptors(size)))
        self._parts, key = [], secrets.token_hex(10)
        context = multiprocessing.get_context("spawn")
        for first in range(0, size, each * GPUS_PER_HOST):
            ours, theirs = context.Pipe()
            ranks = range(first, min(first + each * GPUS_PER_HOST, size))
            process = context.Process(target=serve, args=(theirs, address, size, name, key, ranks))
            process.start()
            theirs.close()
            self._parts.append((process, ours))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, _ in self._parts:
            process.kill()
            process.join()

    def ask(self, name, *arguments):
        """Each part's answer."""
        for _, commands in self._parts:
            commands.send((name, arguments, {}))
        return [commands.recv() for _, commands in self._parts]

    def fail(self, *, for_good=False):
        _, commands = self._parts[-1]
        commands.send(("fail", (), {"for_good": for_good}))
        commands.recv()
        self.generation += 1
