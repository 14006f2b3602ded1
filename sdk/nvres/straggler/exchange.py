"""Asks the collector what the other ranks have measured, and never waits long."""

import queue
import time

from nvres.rank.runtime import get_runtime
from nvres.wire.straggler import GATHER_SECONDS, DetectorScores, DetectorSummary

START_SECONDS = 10.0
"""From `initialize`, how long a collector may take to start."""
ANSWER_SECONDS = 2 * GATHER_SECONDS


class Exchange:
    def __init__(self) -> None:
        self._answers: queue.SimpleQueue[DetectorScores] = queue.SimpleQueue()
        self._started_by = time.monotonic() + START_SECONDS
        self._answering = True
        self.close = get_runtime().subscribe(DetectorScores, self._receive)

    def connected(self, *, patient: bool) -> bool:
        """Only a collector that may still be starting is waited for."""
        while (link := get_runtime().link) and not link.connected:
            if not patient or link.welcome or link.hopeless or time.monotonic() > self._started_by:
                return False
            time.sleep(0.01)
        return link is not None

    def ask(self, question: DetectorSummary) -> DetectorScores | None:
        """After one question goes unanswered, none is waited for until an answer comes."""
        while not self._answers.empty():
            self._answers.get()
        deadline = time.monotonic() + (ANSWER_SECONDS if self._answering else 0)
        get_runtime().offer(question)
        asked = question.report, question.generation, question.proposal is None
        try:
            while True:
                answer = self._answers.get(timeout=max(0, deadline - time.monotonic()))
                if (answer.report, answer.generation, answer.meeting is None) == asked:
                    return answer
        except queue.Empty:
            self._answering = False
            return None

    def _receive(self, answer: DetectorScores) -> None:
        self._answering = True
        self._answers.put(answer)
