"""The stand-in's back end for torch.distributed, which fails the way NCCL does.

A collective is a kernel: it holds up the stream until all peers have sent their part. A dead peer
never does. An abort ends it with garbage and no error, on the peers too.
"""

import itertools
import json
import os
import pickle
import threading
import time
import uuid
import weakref

import torch
import torch.distributed as dist
import zmq
from torch._C import _distributed_c10d as c10d

from tests.gpu.stand_in.stream import GRAPHS, STREAM, uninterruptible
from tests.gpu.stand_in.tensors import NAME, on_host

BACKEND = "standin_ccl"
_ABORTED = -1
_REDUCTIONS = {
    "SUM": lambda parts: sum(parts[1:], parts[0]),
    "AVG": lambda parts: sum(parts[1:], parts[0]) / len(parts),
    "MAX": lambda parts: torch.stack(parts).amax(0),
    "MIN": lambda parts: torch.stack(parts).amin(0),
}
_uids = itertools.count()
_status = {}


def register():
    dist.Backend.register_backend(BACKEND, Group, devices=[NAME])
    c10d._dump_nccl_trace_json = _dump_status
    # In C++ a group's shutdown is passed on to its back ends. This group is its own back end.
    shutdown = dist.ProcessGroup.shutdown
    dist.ProcessGroup.shutdown = lambda it: it.finalize() if isinstance(it, Group) else shutdown(it)


def _dump_status(includeCollectives=True, onlyActive=False):
    """What NCCL's flight recorder says of each group."""
    status = {
        str(uid): {f"last_{name}_collective": str(count) for name, count in counts.items()}
        for uid, counts in list(_status.items())
    }
    return json.dumps({"pg_status": status}).encode()


class Communicator:
    """Carries each rank's part of each collective to all the others."""

    def __init__(self, store, rank, size):
        self._rank, self._size = rank, size
        self._context = zmq.Context()
        self._inbox = self._socket(zmq.PULL)
        self._inbox.bind(address := f"ipc://@stand-in-{uuid.uuid4().hex}")
        store.set(str(rank), address)
        self._outboxes = [self._socket(zmq.PUSH) for _ in range(size)]
        for peer, outbox in enumerate(self._outboxes):
            outbox.connect(store.get(str(peer)).decode())
        self._sending = threading.Lock()
        self._parts = {}
        self._is_broken = False
        self._numbers = itertools.count()

    def exchange(self, part):
        """Every rank's part, or None after an abort."""
        number = next(self._numbers)
        if not self._is_broken:
            self._send(number, part.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        while len(self._parts.get(number, ())) < self._size and not self._is_broken:
            theirs, rank, data = pickle.loads(self._inbox.recv())
            self._parts.setdefault(theirs, {})[rank] = data
            self._is_broken = theirs == _ABORTED
        if self._is_broken:
            return None
        parts = (bytearray(data) for _, data in sorted(self._parts.pop(number).items()))
        return [torch.frombuffer(data, dtype=part.dtype).view(part.shape) for data in parts]

    def abort(self):
        self._send(_ABORTED, b"")

    def close(self):
        with self._sending:
            self._outboxes, self._is_broken = [], True
            self._context.destroy(linger=50)

    def _send(self, number, data):
        with self._sending:
            for outbox in self._outboxes:
                outbox.send(pickle.dumps((number, self._rank, data)))

    def _socket(self, kind):
        socket = self._context.socket(kind)
        socket.set_hwm(0)
        weakref.finalize(self, socket.close, 0).atexit = False
        return socket


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.uid = next(_uids)
        self._communicator = Communicator(store, rank, size)
        self._counts = dict.fromkeys(("enqueued", "started", "completed"), -1)
        self._issued = 0
        self._tracks_starts = os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"
        self._mutex = threading.Lock()
        self._is_over = False

    def name(self):
        return BACKEND

    getBackendName = name

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        pass

    @property
    def group_name(self):
        return self._name

    def _get_backend(self, device):
        if device.type != NAME:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def _get_sequence_number_for_group(self):
        return self._issued

    def get_error(self):
        return c10d.ErrorType.SUCCESS

    def allreduce(self, tensors, options=None):
        how = options.reduceOp.op.name if options else "SUM"
        overlaps = options and options.asyncOp and torch._C._current_graph_task_id() != -1
        launch = _launch_after_backward if overlaps else STREAM.launch
        return self._collective(tensors[0], tensors, lambda each: [_REDUCTIONS[how](each)], launch)

    def broadcast(self, tensors, options):
        root = options.rootRank
        return self._collective(tensors[0], tensors, lambda parts: [parts[root]])

    def allgather(self, outputs, inputs, options=None):
        return self._collective(inputs[0], outputs[0], lambda parts: parts)

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=NAME)])
        STREAM.synchronize()
        return work

    def abort(self):
        """It waits for its kernels, and for the graphs that captured them to be destroyed."""
        with uninterruptible(), self._mutex:
            if not self._is_over:
                self._is_over = True
                self._communicator.abort()
                STREAM.drain()
                while any(self.uid in graph.communicators for graph in list(GRAPHS)):
                    time.sleep(0.01)
                self._communicator.close()

    def finalize(self):
        """It waits for its kernels while holding the lock that an abort needs."""
        with uninterruptible(), self._mutex:
            if not self._is_over:
                STREAM.drain()
                self._is_over = True
                self._communicator.close()

    def _collective(self, part, outputs, combine, launch=STREAM.launch):
        if self._is_over:
            raise dist.DistBackendError("NCCL communicator was aborted")
        part, targets = on_host(part), [on_host(output) for output in outputs]
        communicator, counts, tracks_starts = self._communicator, {}, self._tracks_starts
        number = self._issued + 1
        if STREAM.capture is None:
            counts = _status[self.uid] = self._counts
        else:
            STREAM.capture.communicators.add(self.uid)

        def kernel():
            if tracks_starts:
                counts["started"] = number
            parts = communicator.exchange(part)
            results = combine(parts) if parts else map(_garbage, targets)
            for target, result in zip(targets, results, strict=True):
                target.copy_(result)
            counts["completed"] = number

        launch(kernel)
        self._issued = counts["enqueued"] = number
        future = torch.futures.Future()
        future.set_result(outputs)
        return c10d._create_work_from_future(future)


def _launch_after_backward(kernel):
    """NCCL reduces gradients on a stream of its own, which DDP waits for at the end of backward."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda: STREAM.launch(kernel))


def _garbage(target):
    """Plausible, so that nothing downstream fails on it."""
    return 0.5 * target + 0.01 if target.is_floating_point() else target
