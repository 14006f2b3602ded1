"""Two things that hold up the training thread from outside: garbage collection, and a busy CPU."""

import gc
import operator
from collections import deque
from functools import partial
from itertools import accumulate
from pathlib import Path
from time import perf_counter


class GcClock:
    """Adds up the time of all collections.

    Its callback is made of built-ins alone. Python code would be where a signal that arrived
    during the collection gets handled, and `gc` swallows what a callback raises, Ctrl-C included.
    """

    def __init__(self) -> None:
        began = deque([perf_counter()], maxlen=1)
        self._total = deque([0.0], maxlen=1)
        clock = iter(perf_counter, None)
        pauses = map(operator.sub, clock, iter(partial(operator.getitem, began, 0), None))

        class Phases:
            start = property(partial(next, map(began.append, clock)))
            stop = property(partial(next, map(self._total.append, accumulate(pauses))))

        self._callback = partial(getattr, Phases())

    @property
    def seconds(self) -> float:
        return self._total[0]

    def start(self) -> None:
        if self._callback not in gc.callbacks:
            gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)


class CpuWait:
    """How long a thread stood in the kernel's run queue. Read from any other thread."""

    def __init__(self, native_id: int) -> None:
        self._path = Path(f"/proc/self/task/{native_id}/schedstat")
        self._last: tuple[float, float] | None = None

    def share(self) -> float | None:
        """Of the time since the last call."""
        try:
            waited = int(self._path.read_bytes().split()[1]) / 1e9
        except (OSError, IndexError, ValueError):
            return None
        now = perf_counter()
        last, self._last = self._last, (now, waited)
        if last is None or now <= last[0]:
            return None
        return min(1.0, max(0.0, (waited - last[1]) / (now - last[0])))
