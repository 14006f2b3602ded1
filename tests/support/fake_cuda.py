"""Stands in for `torch.cuda`, and notes each use that would harm a real job."""

import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace


class FakeCuda:
    """Kernels take made-up time, and the GPU finishes them only when told to catch up."""

    def __init__(self, own_device=0, current_device=0):
        self.violations = []
        self.capturing = False
        self.lagging = False
        self.error = None
        self.events_made = 0
        self.events = weakref.WeakSet()
        self.memory = {own_device: 1 << 20}
        self.stream_name = "default"
        self._own, self._current = own_device, current_device
        self._thread = threading.get_ident()
        self._ends = {}
        self._issued = self._finished = 0

    def launch(self, seconds):
        stream = self._own, self.stream_name
        self._ends[stream] = self._ends.get(stream, 0) + seconds

    def catch_up(self):
        self._finished = self._issued

    def is_initialized(self):
        return True

    def device_count(self):
        return 4

    def memory_reserved(self, device):
        return self.memory.get(device, 0)

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, device):
        return device, self.stream_name

    def synchronize(self, *args):
        self.violations.append("synchronised")

    @contextmanager
    def device(self, index):
        self.touch("made current", index)
        before, self._current = self._current, index
        try:
            yield
        finally:
            self._current = before

    def touch(self, what, device=None):
        device = self._current if device is None else device
        if device != self._own or not self.memory:
            self.violations.append(f"{what}: a context on device {device}")
        if self.capturing:
            self.violations.append(f"{what} during capture")
        if threading.get_ident() != self._thread:
            self.violations.append(f"{what} off the training thread")
        if self.error:
            raise self.error

    def Event(self, enable_timing=False):
        self.events_made += 1
        return _Event(self, enable_timing)

    def issue(self, stream):
        self._issued += 1
        return self._issued, self._ends.get(stream, 0)

    def has_finished(self, ticket):
        return not self.lagging or ticket <= self._finished

    def scalar(self, value):
        """The parts of a CUDA tensor that a loss needs."""
        cuda = self

        class Copy:
            def __init__(self):
                self.ticket, _ = cuda.issue(None)

            def __float__(self):
                if not cuda.has_finished(self.ticket):
                    cuda.violations.append("read a copy that was not there yet")
                return value

        class Tensor:
            is_cpu, is_cuda, device = False, True, SimpleNamespace(index=cuda._own)

            def numel(self):
                return 1

            def detach(self):
                return self

            def to(self, device, non_blocking=False):
                cuda.touch("copy", cuda._own)
                if not non_blocking:
                    cuda.synchronize()
                return Copy()

            def item(self):
                cuda.synchronize()
                return value

            __float__ = item

        return Tensor()


class _Event:
    def __init__(self, cuda, timed):
        self._cuda, self._timed = cuda, timed
        self._ticket = self._stream = None
        cuda.events.add(self)

    def record(self, stream):
        self._cuda.touch("record", stream[0])
        if self._ticket and not self._cuda.has_finished(self._ticket):
            self._cuda.violations.append("an event was recycled before it was read")
        self._stream = stream
        self._ticket, self._time = self._cuda.issue(stream)

    def query(self):
        self._cuda.touch("query")
        return self._ticket is None or self._cuda.has_finished(self._ticket)

    def elapsed_time(self, end):
        self._cuda.touch("elapsed_time")
        if not (self._timed and end._timed and self._ticket and end._ticket):
            raise ValueError("untimed or unrecorded")
        if not (self.query() and end.query()):
            raise RuntimeError("unfinished")
        if self._stream != end._stream:
            self._cuda.violations.append("events of two streams were compared")
        return 1000 * (end._time - self._time)

    def synchronize(self):
        self._cuda.synchronize()
