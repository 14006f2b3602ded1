"""Jobs at chosen moments, set out by hand so that screens of them never vary."""

import threading

import msgspec
from msgspec.structs import force_setattr, replace

from nvres.wire.nodes import Outcome
from nvres.wire.operator import Frame, GetFrame
from nvres.wire.restarts import Policy, RankStatus
from nvres.wire.session import JobRef
from nvres.wire.telemetry import GpuReading, Health, PackedGpuReading, Pulse, Step, Timings
from nvres.wire.views import Finding, Restart, RestartTimings
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.analysis.scorer import RankScore, Scores, SectionTime
from nvres_collector.control import reporting
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member, Membership
from nvres_collector.control.phases import Lifecycle
from nvres_collector.control.run import Run
from nvres_collector.control.state import JobState
from nvres_collector.control.status import Hang, ViewRequest
from nvres_collector.views.job import JobView
from nvres_tui.sources import Source

START = 1_800_000_000.0
STEP_SECONDS = 0.25
TRACEBACK = """Traceback (most recent call last):
  File "/home/train.py", line 41, in train
    loss = model(batch)
ValueError: the batch is empty
"""
STUCK = """  File "/home/train.py", line 39, in train
    batch = next(batches)
  File "/home/data.py", line 12, in fetch
    return ready.get()
"""
WAITING = "".join(
    f'  File "/env/site-packages/torch/layer{n}.py", line {n}, in call\n    inner()\n'
    for n in range(12)
) + ('  File "/home/train.py", line 42, in train\n    loss.backward()\n')


def force(record, **fields):
    """Sets fields of the job's state behind control's back."""
    for name, value in fields.items():
        force_setattr(record, name, value)


class Scene:
    """A job whose ranks step four times a second, until something is made to happen."""

    def __init__(self, ranks=4, *, gpus=False, name="llama", per_host=2, simulated=False):
        self.members = {}
        for rank in range(ranks):
            host = f"node{rank // per_host:03}"
            self.members[rank] = Member(
                rank + 1, rank, host, host, 4000 + rank, rank=rank, status=RankStatus("running")
            )
        state = JobState(
            "run-1",
            JobRef("key", name, simulated),
            START,
            lifecycle=Lifecycle("running"),
            members=Membership(ranks, ranks, ranks, self.members, Policy()),
        )
        self.job = job = Job(state, START)
        self.control = Run(job)
        self.ledger = Ledger()
        self.view = JobView(self.ledger, lambda rank: self.breakdown(rank))
        self.analysis, self.findings, self.steps_lost = Scores(), (), None
        self.gpus, self.per_host, self.numbered = gpus, per_host, True
        self.scores = dict.fromkeys(range(ranks), 1.0)
        self.step = self.resumed_from = 0
        job.record("job", "started")
        self.ledger.follow_steps(self.status(), None)

    def status(self):
        return reporting.status(self.job)

    def analyse(self):
        """Show `analysis` and `findings` as they are now."""
        self.job.step_seconds = self.analysis.step_seconds
        status = replace(self.status(), steps_lost=self.steps_lost)
        self.view.update(status, self.analysis, self.findings)

    def summary(self):
        return reporting.summary(self.job)

    def snapshot(self):
        return self.view.snapshot(self.status())

    def answer(self, request):
        asks = isinstance(request, GetFrame) and request.wanted.refusals
        refusals = reporting.refusals(self.job, request.wanted) if asks else None
        return self.view.answer(ViewRequest(b"viewer", request, self.status(), refusals))

    def presence(self, initial_rank):
        return self.job.contact.of(self.members[initial_rank])

    def hear(self, message):
        """From rank 0."""
        self.control.ranks.hear(self.members[0], self.presence(0), message)

    def run(self, seconds=1, *, stepping=True):
        job = self.job
        for _ in range(seconds):
            job.clock.now += 1
            self.step += 4 * stepping
            pulse = self._pulse()
            for member in job.members.live():
                presence = job.contact.of(member)
                presence.peer, presence.heard, presence.pulsed = b"peer", job.now, job.now
                presence.current = pulse
                gpu = PackedGpuReading.of(self._gpu(member.initial_rank)) if self.gpus else None
                presence.latest = Pulse(job.generation, gpu=gpu)
            self.analysis = Scores(
                {rank: self._scored(rank, score) for rank, score in self.scores.items()},
                notes=self.analysis.notes,
                step_seconds=STEP_SECONDS,
                loss=8 / (1 + self.step / 50),
            )
            self.analyse()
        return self

    def slow(self, rank, score=0.62):
        self.scores[rank] = score
        host = self.members[rank].host
        finding = Finding(
            kind="slow_rank",
            ranks=(rank,),
            section="forward",
            cost=1 - score,
            summary=f"rank {rank} on {host} is {1 / score:.1f}× slower than its peers in forward",
            advice="Look at its GPU's cooling, or restart without it.",
            evidence=("slower on 38 of the last 40 steps", "its peers wait for it in backward"),
            restart_helps=False,
        )
        return self.find(finding)

    def find(self, finding):
        job = self.job
        self.findings = tuple(sorted((*self.findings, finding), key=lambda f: -(f.cost or 0)))
        job.record("finding", finding.summary, finding.ranks)
        return self.run()

    def hang(self, rank):
        job = self.job
        finding = Finding(
            kind="hang",
            ranks=(rank,),
            section="data",
            cost=1.0,
            summary=f"rank {rank} is stuck in data after step {self.step}; the others wait",
            advice="Restart the job.",
            restart_helps=True,
        )
        others = frozenset(self.members) - {rank}
        job.hang = Hang((rank,), others, finding)
        for each in self.members:
            self.presence(each).stack = STUCK if each == rank else WAITING
        return self.find(finding)

    def crash(self, rank, resume_from, detail="ValueError: the batch is empty"):
        """An exception, and its restart."""
        job, restarts = self.job, self.job.restarts
        force(job.lifecycle, generation=job.generation + 1)
        force(restarts, count=restarts.count + 1)
        restarts.by_number[restarts.count] = Restart(
            generation=job.generation,
            time=job.now,
            cause="exception",
            ranks=(rank,),
            hosts=(self.members[rank].host,),
            detail=detail,
            traceback=TRACEBACK,
            step=self.step,
        )
        job.record("restart", f"restarting: rank {rank} raised {detail}", [rank])
        return self.resume(resume_from)

    def resume(self, step):
        job = self.job
        phases = RestartTimings(
            detect=0.004, abort=0.031, checks=0.002, barrier=0.023, first_step=0.25
        )
        job.restarts.amend_past(job.restarts.count, state="done", seconds=0.31, phases=phases)
        job.restarts.finish()
        force(job.lifecycle, phase="running")
        job.record("resumed", "restarted in place in 0.31 s")
        if self.numbered:
            self.steps_lost = (self.steps_lost or 0) + self.step - step
        self.step = self.resumed_from = step
        return self.run()

    def fail_check(self, rank, check="ecc", detail="2 uncorrected errors"):
        self.presence(rank).health[check] = Health(check, "fail", detail)
        return self.run()

    def end(self, why=""):
        force(self.job.lifecycle, outcome=Outcome(not why, why), phase="ended")
        self.analyse()
        return self

    def _pulse(self):
        number = self.step if self.numbered else None
        last = Step(max(self.step - self.resumed_from - 1, 0), (), STEP_SECONDS, number)
        generation = self.job.generation
        return Pulse(generation, self.step, "data", timings=Timings((), (last,)))

    def _scored(self, rank, score):
        if score is None:
            return RankScore(why_unscored="no peers")
        return RankScore(
            score,
            clock="gpu" if self.gpus else "cpu",
            group=f"stage{rank * 2 // len(self.scores)}" if self.gpus else None,
            slowest_section="forward" if score < 1 else None,
            wait_share=0.02 if score < 1 else 0.36,
        )

    def breakdown(self, rank):
        extra = 0.16 / (self.scores.get(rank) or 1) - 0.16
        return (
            SectionTime("data", "input", 0.008, 0.008),
            SectionTime("forward", "work", 0.052 + extra, 0.052),
            SectionTime("backward", "work", 0.1, 0.1),
            SectionTime("all_reduce", "wait", max(0.004, 0.09 - extra), 0.09),
        )

    def _gpu(self, rank):
        hot = (self.scores.get(rank) or 1) < 1
        return GpuReading(
            uuid=f"GPU-{rank:08x}",
            name="NVIDIA H100 80GB HBM3",
            index=rank % self.per_host,
            utilization=0.97,
            memory_used=61 * 2**30,
            memory_total=80 * 2**30,
            sm_clock_mhz=1210 if hot else 1980,
            max_sm_clock_mhz=1980,
            temperature_c=89 if hot else 60 + rank % 7,
            power_w=420 if hot else 640,
            power_limit_w=700,
            throttle_reasons=("thermal slowdown",) if hot else (),
        )


class SceneSource(Source):
    """A collector's own answers, less the socket. Hold `lock` while changing the scene."""

    def __init__(self, scene, read_only=None):
        self.scene, self.read_only = scene, read_only
        self.lock = threading.RLock()
        self.error = None
        self.orders, self.stacks_wanted, self.frames = [], [], []
        self.closed = False

    def frame(self, wanted):
        with self.lock:
            if self.error:
                raise self.error
            frame = self.scene.answer(GetFrame("run-1", wanted)).frame
        self.frames.append(msgspec.msgpack.decode(msgspec.msgpack.encode(frame), type=Frame))
        return self.frames[-1]

    def want_stacks(self, initial_rank):
        self.stacks_wanted.append(initial_rank)

    def restart(self, request):
        with self.lock:
            self.orders.append(request)
            return self.scene.control.request_restart(request)

    def close(self):
        self.closed = True
