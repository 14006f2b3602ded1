"""The thread that watches a rank for stalls and growing memory, and tells the collector."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic

from msgspec.structs import replace

from nvres.log import log, warn_once
from nvres.rank.progress import Progress
from nvres.rank.symptoms.memory import MemoryWatch
from nvres.rank.symptoms.stalls import CpuWaits, StallSampler
from nvres.rank.timing.backlog import Sample
from nvres.rank.timing.recorder import Recorder
from nvres.wire.background import BackgroundCall
from nvres.wire.memory import MemoryGrowth
from nvres.wire.stalls import Stalls

_MEMORY_SECONDS = 0.25
_REPEAT_SECONDS = 15.0
_LAST_ROUND_SECONDS = 0.15
_Symptom = Stalls | MemoryGrowth


class SymptomMonitor:
    """`offer` may lose a message, so each symptom is sent when it changes and again later."""

    def __init__(
        self, recorder: Recorder, progress: Progress, offer: Callable[[_Symptom], None]
    ) -> None:
        self._recorder, self._progress, self._offer = recorder, progress, offer
        self._finished: deque[tuple[int, list[Sample]]] = deque(maxlen=64)
        """Batches of steps, each with the recorder's `resets`."""
        self._sent: dict[type, tuple[_Symptom, float]] = {}
        self._running = threading.Lock()
        self._running.acquire()
        self._is_stopping = False
        self._call: BackgroundCall[None] | None = None

    def start(self) -> None:
        """Never blocks or raises."""
        with suppress(RuntimeError):  # The process is exiting, or may have no more threads.
            self._call = BackgroundCall(self._run, "symptoms")

    def stop(self) -> None:
        """Judges the last steps, and returns within 0.2 s."""
        self.take_steps()
        if self._call and not self._is_stopping:
            self._is_stopping = True
            self._running.release()
            self._call.wait(_LAST_ROUND_SECONDS)

    def take_steps(self) -> None:
        """Call before a pulse, which takes the finished steps away and sends only some of them."""
        resets = self._recorder.resets
        if steps := self._recorder.unsent_steps():
            self._finished.append((resets, steps))

    def _run(self) -> None:
        try:
            with closing(CpuWaits()) as cpu_waits:
                while self._watch_generation(cpu_waits):
                    pass
        except Exception as error:
            log.debug("the symptom monitor failed", exc_info=True)
            if not self._is_stopping:
                problem = f"stalls and growing memory are not looked for: {error!r}"
                warn_once("symptoms", f"{problem}. Training goes on.")

    def _watch_generation(self, cpu_waits: CpuWaits) -> bool:
        """False once the monitor is stopped."""
        recorder, resets = self._recorder, self._recorder.resets
        sampler = StallSampler(recorder, cpu_waits, monotonic())
        memory, memory_due = MemoryWatch(recorder.at_step_end), 0.0
        while True:
            is_last = self._running.acquire(timeout=sampler.interval)
            if recorder.resets != resets:
                return not is_last
            now, generation = monotonic(), self._progress.generation
            sampler.tick(now)
            while self._finished:
                its_resets, steps = self._finished.popleft()
                if its_resets == resets:
                    stalls = sampler.add(steps)
                    self._tell(Stalls(generation, stalls), bool(stalls), now)
            if is_last:
                return False
            if now >= memory_due and not recorder.is_disturbed:  # A profiler's events pile up.
                memory_due = now + _MEMORY_SECONDS
                growth = memory.sample(now, recorder.step_count, self._progress.gpu)
                symptom = replace(growth or MemoryGrowth(0), generation=generation)
                self._tell(symptom, growth is not None, now)

    def _tell(self, symptom: _Symptom, holds: bool, now: float) -> None:
        last = self._sent.get(type(symptom))
        if holds if last is None else symptom != last[0] or now - last[1] >= _REPEAT_SECONDS:
            self._sent[type(symptom)] = symptom, now
            self._offer(symptom)
