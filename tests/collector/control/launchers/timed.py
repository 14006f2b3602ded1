"""Pretend launchers whose workers send timings, to the real analysis and on to the real control."""

from functools import partial

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from nvres.wire.fault_cost import FaultCost
from nvres.wire.restarts import Capabilities, Saved
from nvres.wire.telemetry import Pulse, Step, Timings
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import JobState
from nvres_collector.control.status import Conclusions
from nvres_collector.monitor import Monitor
from nvres_collector.timings_csv import read_timings
from tests.collector.control.launchers.pretend import Site
from tests.support.simulation import WATCHED
from tests.support.traces import CULPRITS, TRACES

RESUME = Capabilities(saves_on_request=True, reports_resume=True)
_VERDICTS = ("evicted", "given_back")
NO_LOSS = FaultCost(0, host=0)


class TimedSite(Site):
    """Each rank takes a step a second. A restart takes `first_step` seconds to its first one.

    `slow` multiplies work, and `loading` and `outside` add seconds. All are by host or by rank.
    """

    def __init__(self, nodes=3, first_step=1, script=RESUME, cost=NO_LOSS, **settings):
        self.script, self.cost, self.first_step, self.noise = script, cost, first_step, 0.01
        self.slow, self.loading, self.outside, self.groups, self.gpus = {}, {}, {}, {}, {}
        self.save = lambda process: process.say(Saved(self.state.lifecycle.generation))
        self.findings, self.said = (), []
        self._random, self._index, self._saved = np.random.default_rng(0), {}, set()
        super().__init__(nodes, **{"evict_stragglers": True} | settings)
        self.spare = self.join()
        self._listen()
        self.wait(0)
        self.now += self.first_step

    def wait(self, seconds=3):
        super().wait(0)
        for _ in range(seconds):
            processes, generation = self.processes(), self.state.lifecycle.generation
            index = self._index[generation] = self._index.get(generation, -1) + 1
            for process, timings in zip(processes, self.timings(processes, index), strict=True):
                process.pulse = partial(self._pulse, process, generation, index, timings)
            super().wait(1)

    def timings(self, processes, index):
        def each(values, default):
            keys = ((process.node.host, process.worker.rank) for process in processes)
            return np.array([values.get(host, values.get(rank, default)) for host, rank in keys])

        noise = np.exp(self._random.normal(0, self.noise, len(processes)))
        work, data = 0.9 * noise * each(self.slow, 1), 0.02 + each(self.loading, 0.0)
        busy = data + work + each(self.outside, 0)
        wall = float(busy.max(initial=0)) + 0.08
        rows = np.stack([data, work / 3, work * 2 / 3, wall - busy], 1).tolist()
        return [
            Timings(WATCHED, (Step(index, tuple(row), wall),), self.groups.get(rank))
            for rank, row in enumerate(rows)
        ]

    def verdicts(self):
        return [
            (event.verdict, *event.hosts) for event in self.events() if event.verdict in _VERDICTS
        ]

    def events(self):
        return list(self._run.job.events) if self.state else []

    def role(self, host):
        return next(node.role for node in self.state.nodes if node.host == host)

    def move_collector(self):
        """The next one has only what was journalled."""
        state, events = JobState.restore([msgpack.encode(self.state)]), self.events()
        self.core = Collector("next", self.now, standalone=False)
        self.core.recover(state, events, "elsewhere")
        self._listen()

    def _pulse(self, process, generation, index, timings):
        process.say(self.script)
        if self.cost:
            process.say(replace(self.cost, generation=generation))
        pulse = Pulse(generation, index + 1, first_step=self.first_step, timings=timings)
        process.say(replace(pulse, gpu=self.gpus.get(process.worker.rank)))
        if not (process.order and process.order.save):
            self._saved.discard(process)
        elif process not in self._saved:
            self._saved.add(process)
            self.save(process)

    def _listen(self):
        core, flush, monitor = self.core, self.core.flush, Monitor()

        def flush_and_analyse():
            actions = flush()
            for result in monitor.apply(actions, self.now):
                if isinstance(result, Conclusions):
                    self.findings = result.open_findings.findings
                    core.conclude(result, self.now)
            unsaid = (notice.text for notice in self.state.timeline.unsaid)
            self.said += [text for text in unsaid if text not in self.said]
            return actions + flush()

        core.flush = flush_and_analyse


class TraceSite(TimedSite):
    """Plays a recorded trace over and over, where a restart costs as little as a second.

    If it is to be `healthy`, each of its culprits gets the timings of a peer.
    """

    def __init__(self, name, *, healthy=False):
        steps = {}
        for _, rank, timings in read_timings(TRACES / name):
            steps.setdefault(timings.steps[0].index, {})[rank] = timings
        self._steps, self._stand_ins = list(steps.values()), {}
        groups = {rank: timings.group for rank, timings in self._steps[0].items()}
        for culprit in CULPRITS[name] if healthy else ():
            peers = (rank for rank in groups.keys() - {culprit} if groups[rank] == groups[culprit])
            self._stand_ins[culprit] = min(peers)
        super().__init__(len(self._steps[0]) // 2)

    def timings(self, processes, index):
        by_rank = self._steps[index % len(self._steps)]
        batches = [by_rank[self._stand_ins.get(rank, rank)] for rank in sorted(by_rank)]
        return [replace(each, steps=(replace(each.steps[0], index=index),)) for each in batches]
