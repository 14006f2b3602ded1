"""The hooks by which `watch()` looks for replicas that differ, and for NaN."""

import atexit
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch

from nvres.rank.gate import Gate
from nvres.rank.identity import Identity
from nvres.rank.progress import Progress
from nvres.rank.symptoms.checksums import Checksummer, Wrapped
from nvres.rank.symptoms.first_nan import NanWatch
from nvres.rank.symptoms.readback import Readback
from nvres.rank.timing.recorder import Recorder
from nvres.rank.timing.watcher import Args, Finish, Kwargs, SafeHook
from nvres.torch_private import replicas
from nvres.torch_private import training_calls as calls
from nvres.wire.numerics import BadNumbers, Checksums, Replica

_SECONDS_AT_EXIT = 0.2


class Rank(Protocol):
    """What this needs of the `Runtime`."""

    recorder: Recorder
    progress: Progress
    gate: Gate
    identity: Identity | None

    @property
    def generation(self) -> int: ...

    def post(self, event: BadNumbers) -> None: ...

    def offer(self, message: Checksums) -> None: ...


class NumberWatcher:
    def __init__(self, runtime: Rank) -> None:
        self._runtime, self._recorder = runtime, runtime.recorder
        self._watches_collectives = False
        self._begin_generation()

    def install(self) -> None:
        # Hooks on the calls that are timed too share their names, so that a change warns once.
        SafeHook("backward passes", self._run_backward).attach(calls.hook_backward)
        SafeHook("optimizer steps", self._optimize).attach(calls.hook_optimizers)
        SafeHook("new optimizers", self._make_optimizer).attach(replicas.hook_new_optimizers)
        if torch.distributed.is_available():
            for what, method, begin in (
                ("new DDP wrappers", "__init__", self._make_wrapper),
                ("the waits of DistributedDataParallel", "_pre_forward", self._run_forward),
                ("no_sync()", "no_sync", self._no_sync),
            ):
                SafeHook(what, begin).attach(partial(replicas.hook_wrappers, method=method))
            SafeHook("the loading of weights", self._load).attach(replicas.hook_loading)
            SafeHook("clipping", self._clip).attach(replicas.hook_clipping)
        atexit.register(self._at_exit)

    def _begin_generation(self) -> None:
        self._generation = self._runtime.generation
        self._readback = Readback()
        self._nans = NanWatch(self._readback, self._blank_report, self._post)
        self._sums = Checksummer(self._readback, self._step, self._offer, self._watch_collectives)

    def _follow_restarts(self) -> None:
        if self._runtime.progress.generation > self._generation:
            self._nans.unhook()
            self._begin_generation()

    def _make_optimizer(self, args: Args, kwargs: Kwargs) -> Finish:
        self._follow_restarts()
        return _if_returned(partial(self._nans.add_optimizer, args[0]))

    def _make_wrapper(self, args: Args, kwargs: Kwargs) -> Finish:
        self._follow_restarts()
        return _if_returned(partial(self._adopt, args[0]))

    def _adopt(self, wrapper: Any) -> Wrapped:
        self._nans.add_wrapper(wrapper)
        return self._sums.wrap(wrapper)

    def _run_forward(self, args: Args, kwargs: Kwargs) -> None:
        if torch.is_grad_enabled():
            self._follow_restarts()
            wrapper = args[0]
            model = self._sums.find(wrapper) or self._adopt(wrapper)
            model.forward(bool(wrapper.require_backward_grad_sync))
            self._nans.forward((*args[1:], *kwargs.values()))
            if self._nans.has_open_questions:
                self._nans.follow_up()

    def _run_backward(self, args: Args, kwargs: Kwargs) -> Finish | None:
        if not kwargs.get("accumulate_grad") or calls.in_backward():
            return None
        self._follow_restarts()
        self._sums.backward()
        is_training = args and args[0] and self._recorder.on_training_thread()
        return self._nans.backward(args[0][0]) if is_training else None

    def _optimize(self, args: Args, kwargs: Kwargs) -> Finish | None:
        self._nans.add_optimizer(args[0])
        self._sums.update(args[0])
        return _if_returned(self._nans.follow_up) if self._nans.has_open_questions else None

    def _no_sync(self, args: Args, kwargs: Kwargs) -> None:
        self._sums.no_sync(args[0])

    def _load(self, args: Args, kwargs: Kwargs) -> None:
        self._sums.load(args[0])

    def _clip(self, args: Args, kwargs: Kwargs) -> None:
        self._sums.clip()

    def _watch_collectives(self) -> None:
        """Only a job that may be averaging its weights pays for this hook."""
        if not self._watches_collectives:
            self._watches_collectives = True
            SafeHook("collectives", self._exchange).attach(calls.hook_collectives)

    def _exchange(self, args: Args, kwargs: Kwargs) -> None:
        if not calls.in_backward():
            for each in (*args, *kwargs.values()):
                if isinstance(each, torch.Tensor):
                    self._sums.exchange(each)

    def _step(self) -> int:
        """The step that is under way, as a loop that counts from 0 calls it."""
        recorder = self._recorder
        return (recorder.step or 0) + 1 if recorder.numbered else recorder.step_count

    def _blank_report(self) -> BadNumbers:
        who = self._runtime.identity
        return BadNumbers(
            self._generation,
            step=self._step(),
            world_size=max(replicas.world_size(), who.world_size if who else 1),
            tick=self._sums.common_tick(),
            is_stage=self._recorder.pipeline_stage is not None,
        )

    def _post(self, report: BadNumbers) -> None:
        if not self._runtime.gate.is_closed:  # An aborted collective leaves garbage.
            self._runtime.post(report)

    def _offer(self, found: tuple[Replica, ...]) -> None:
        if not self._runtime.gate.is_closed:
            self._runtime.offer(Checksums(self._generation, found))

    def _at_exit(self) -> None:
        """Reads what the GPU still owes, unless it is stuck or broken."""
        with suppress(Exception):
            if self._has_read_all():
                self._nans.follow_up()
                self._has_read_all()

    def _has_read_all(self) -> bool:
        deadline = time.monotonic() + _SECONDS_AT_EXIT
        self._readback.read()
        while self._readback.in_flight and time.monotonic() < deadline:
            time.sleep(0.002)
            self._readback.read()
        return not self._readback.in_flight


def _if_returned(action: Callable[[], object]) -> Finish:
    def finish(returned: bool) -> None:
        if returned:
            action()

    return finish
