"""The stand-in's one stream: a worker thread that runs what was launched, in order and later."""

import signal
import threading
import time
import weakref
from contextlib import contextmanager
from queue import SimpleQueue

LAUNCH_QUEUE = 1024
"""As on a GPU, a launch blocks once this many are waiting."""
_DEFERRED_SIGNALS = {signal.SIGINT, *range(signal.SIGRTMIN, signal.SIGRTMAX)}


@contextmanager
def uninterruptible():
    """Python runs no signal handler until a call into a GPU's driver has returned."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _DEFERRED_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Stream:
    def __init__(self):
        self.capture = None
        """The graph that takes the launches, instead of the queue."""
        self.synchronizations = 0
        self.is_started = False
        self._queue = SimpleQueue()
        self._error = None
        self._aside = threading.local()

    @contextmanager
    def bypassed(self):
        """Stands for a second stream: what this thread launches runs at once, past the queue."""
        self._aside.is_on = True
        try:
            yield
        finally:
            self._aside.is_on = False

    def start(self):
        """On first use, so that a process may fork until then."""
        if not self.is_started:
            self.is_started = True
            threading.Thread(target=self._work, name="stand-in", daemon=True).start()

    def launch(self, kernel):
        if self.capture is not None:
            self.capture.kernels.append(kernel)
            return
        if getattr(self._aside, "is_on", False):
            kernel()
            return
        self.start()
        if self._queue.qsize() >= LAUNCH_QUEUE:
            self.drain()
        self._queue.put(kernel)

    def query(self):
        return self._queue.empty()

    def synchronize(self):
        if self.capture is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.synchronizations += 1
        self.drain()
        if self._error:
            raise RuntimeError(f"device-side assert triggered: {self._error}")

    def drain(self):
        if getattr(self._aside, "is_on", False):
            return
        self.start()
        done = threading.Lock()
        done.acquire()
        self._queue.put(done.release)
        with uninterruptible():
            done.acquire()

    def _work(self):
        while True:
            try:
                self._queue.get()()
            except Exception as error:
                self._error = self._error or repr(error)


STREAM = Stream()
GRAPHS = weakref.WeakSet()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._passed = [0.0]

    def record(self, stream=None):
        passed = self._passed = []
        self._done = done = threading.Lock()
        done.acquire()
        STREAM.launch(lambda: (passed.append(time.perf_counter()), done.release()))

    def query(self):
        return bool(self._passed)

    def synchronize(self):
        if not self._passed:
            STREAM.synchronizations += 1
            with uninterruptible(), self._done:
                pass

    def elapsed_time(self, end):
        return 1000 * (end._passed[0] - self._passed[0])


class CUDAGraph:
    """Like a CUDA graph, it keeps the communicators that it captured from being aborted."""

    def __init__(self):
        self.kernels, self.communicators = [], set()
        GRAPHS.add(self)

    def replay(self):
        for kernel in self.kernels:
            STREAM.launch(kernel)


@contextmanager
def graph(captured):
    STREAM.synchronize()
    STREAM.capture = captured
    try:
        yield
    finally:
        STREAM.capture = None
