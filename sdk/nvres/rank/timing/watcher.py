"""`watch()`: which of torch's calls open which section, and which end a step."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nvres.rank.faults import stack_of
from nvres.rank.timing.recorder import Recorder
from nvres.rank.timing.sections import Section
from nvres.rank.timing.stages import Stages
from nvres.torch_private import flight_recorder, groups, loaders
from nvres.torch_private import training_calls as calls
from nvres.torch_private.dynamo import never_compiled
from nvres.torch_private.fallback import Feature
from nvres.wire.hangs import Departure
from nvres.wire.locations import own_line
from nvres.wire.sections import EVALUATION, TRANSFERS

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Finish = Callable[[bool], None]
"""Called after torch's call, with False if that raised."""


class SafeHook:
    """A hook around one kind of torch's calls. It turns itself off at its first failure."""

    def __init__(self, what: str, begin: Callable[[Args, Kwargs], Finish | None]) -> None:
        self._feature = Feature(f"watching {what}", instead="Training goes on")
        self._begin = begin

    def attach(self, how: Callable[["SafeHook"], None]) -> None:
        try:
            how(self)
        except Exception as error:
            self._feature.turn_off(error)

    @never_compiled(nor_callees=True)
    def before(self, args: Args, kwargs: Kwargs) -> Finish | None:
        try:
            return self._begin(args, kwargs) if self._feature.is_on else None
        except Exception as error:
            self._feature.turn_off(error)
            return None

    @never_compiled(nor_callees=True)
    def after(self, token: Finish, returned: bool) -> None:
        try:
            token(returned)
        except Exception as error:
            self._feature.turn_off(error)


class Watcher:
    """Each hook opens its section, and returns the `Finish` that closes it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stack = recorder.stack
        self._data = recorder.section("data", "input")
        self._forward = recorder.section("forward", "work")
        self._backward = recorder.section("backward", "work")
        self._optimizer = recorder.section("optimizer", "work")
        self._collectives = recorder.section("collectives", "wait")
        self._step_optimizer = StepOptimizer()
        self._stages = Stages(recorder)
        self._unloaded = {*calls.WAITING_METHODS, calls.PIPELINE_STAGES}
        self._unawaited = 0
        """How many of this step's asynchronous collectives have yet to be waited for."""

    def install(self) -> None:
        SafeHook("data loading", self._load).attach(calls.hook_data_loading)
        SafeHook("forward passes", self._call_module).attach(
            partial(calls.hook_modules, stack=self._stack, forward=self._forward)
        )
        SafeHook("backward passes", self._run_backward).attach(calls.hook_backward)
        SafeHook("optimizer steps", self._optimize).attach(calls.hook_optimizers)
        if torch.distributed.is_available():
            SafeHook("collectives", self._run_collective).attach(calls.hook_collectives)
            SafeHook("sends and receives", self._transfer).attach(
                partial(calls.hook_collectives, names=calls.TRANSFERS)
            )
            SafeHook("asynchronous work", self._wait_for_work).attach(calls.hook_work)
            SafeHook("functional collectives", self._wait).attach(calls.hook_functional_waits)
            SafeHook("device meshes", self._make_mesh).attach(self._find_meshes)
            flight_recorder.count_transfers()
        self._hook_loaded_modules()

    def _hook_loaded_modules(self) -> None:
        """FSDP takes a second to import, so its hooks wait until the script has done that."""
        for module in sys.modules.keys() & self._unloaded:
            self._unloaded.remove(module)
            if module == calls.PIPELINE_STAGES:
                SafeHook("pipeline stages", self._run_stage).attach(calls.hook_pipeline_stages)
                continue
            hook = SafeHook(f"the waits of {', '.join(calls.WAITING_METHODS[module])}", self._wait)
            hook.attach(partial(calls.hook_waiting_methods, module))

    def _load(self, args: Args, kwargs: Kwargs) -> Finish | None:
        if getattr(args[0], "num_workers", 0):
            self._recorder.prefetches = True
        self._data.__enter__()
        return partial(self._loaded, args[0])

    def _loaded(self, loading: object, returned: bool) -> None:
        self._data.__exit__(None, None, None)
        if not returned and sys.exc_info()[0] is StopIteration:
            loop = own_line(stack_of(sys._getframe()))
            ended = Departure(loop, loaders.batches_given(loading))
            self._recorder.loader_ended = self._recorder.step_count, ended

    def _wait(self, args: Args, kwargs: Kwargs) -> Finish | None:
        return None if self._is_waiting() else _open(self._collectives)

    def _run_collective(self, args: Args, kwargs: Kwargs) -> Finish | None:
        if self._is_waiting():
            return None
        self._unawaited += bool(kwargs.get("async_op"))
        return _open(self._collectives)

    def _transfer(self, args: Args, kwargs: Kwargs) -> Finish | None:
        return None if self._is_waiting() else _open(self._recorder.section(TRANSFERS, "wait"))

    def _wait_for_work(self, args: Args, kwargs: Kwargs) -> Finish | None:
        """A `Work` does not say what it is for. Unless a collective is due, it is a transfer."""
        if self._is_waiting() or not self._unawaited:
            return self._transfer(args, kwargs)
        self._unawaited -= 1
        return _open(self._collectives)

    def _is_waiting(self) -> bool:
        innermost = self._stack.top[0]
        return innermost is not None and innermost.kind == "wait"

    def _call_module(self, args: Args, kwargs: Kwargs) -> Finish | None:
        # Neither recomputed activations nor a data set's transforms are a forward pass.
        if calls.in_backward():
            return None
        for section, *_ in self._stack.entries():
            if section is self._forward or section.kind == "input" or section.name == EVALUATION:
                return None
        if not torch.is_grad_enabled() and self._is_evaluated(args[0]):
            return _open(self._recorder.section(EVALUATION, "work"))
        if self._recorder.step_count == 0:
            self._hook_loaded_modules()  # A pipeline's stage must be known in its first step.
        return _open(self._forward)

    def _is_evaluated(self, called: object) -> bool:
        model = self._recorder.trained_models.get(id(called))
        return model is not None and not model.training

    def _run_backward(self, args: Args, kwargs: Kwargs) -> Finish | None:
        recorder = self._recorder
        if calls.in_backward() or not recorder.on_training_thread():
            return None
        self._hook_loaded_modules()
        thread, handle = threading.get_ident(), None
        if groups.default_group() is not None:
            handle = calls.at_end_of_work(args, kwargs, self._collectives.__enter__)

        def finish(returned: bool) -> None:
            recorder.is_autograd_thread, self._stack.thread = None, thread
            if self._stack.top[0] is self._collectives:
                self._collectives.__exit__(None, None, None)
            self._backward.__exit__(None, None, None)
            if handle is not None:
                handle.remove()

        self._backward.__enter__()
        recorder.is_autograd_thread = calls.in_backward
        return finish

    def _optimize(self, args: Args, kwargs: Kwargs) -> Finish | None:
        recorder, count = self._recorder, self._recorder.step_count

        def finish(returned: bool) -> None:
            self._optimizer.__exit__(None, None, None)
            # If the count has moved, an optimizer that this one wraps has ended the step.
            if (
                returned
                and recorder.step_count == count
                and self._step_optimizer.ends_step(args[0], count)
            ):
                recorder.end_watched_step()
                if self._stack.top[0] is not None:
                    self._close_lost_forward()

        self._unawaited = 0
        self._optimizer.__enter__()
        return finish

    def _close_lost_forward(self) -> None:
        """A forward section that lost its exit to an interrupt would else stay open for good."""
        for entry in self._stack.entries():
            if entry[0] is self._forward and self._recorder.on_training_thread():
                self._stack.remove(entry)

    def _find_meshes(self, hook: SafeHook) -> None:
        calls.hook_new_meshes(hook)
        if groups.default_group() is not None:
            mesh_type = torch.distributed.device_mesh.DeviceMesh
            for mesh in [each for each in gc.get_objects() if issubclass(type(each), mesh_type)]:
                self._stages.note_mesh(mesh)

    def _make_mesh(self, args: Args, kwargs: Kwargs) -> Finish | None:
        return lambda returned: self._stages.note_mesh(args[0]) if returned else None

    def _run_stage(self, args: Args, kwargs: Kwargs) -> None:
        self._stages.note_stage(args[0])


class StepOptimizer:
    """Chooses the optimizer that ends each step, where several take turns, as in a GAN."""

    def __init__(self) -> None:
        self._chosen: Callable[[], object] = lambda: None
        self._others: weakref.WeakSet[Any] = weakref.WeakSet()

    def ends_step(self, optimizer: object, steps: int) -> bool:
        """The first to step is chosen, until another has stepped twice without it."""
        if optimizer is not self._chosen():
            if steps > 0 and optimizer not in self._others:
                self._others.add(optimizer)
                return False
            self._chosen = weakref.ref(optimizer)
        if self._others:
            self._others.clear()
        return True


def _open(section: Section) -> Finish:
    section.__enter__()
    return partial(section.__exit__, None, None)
