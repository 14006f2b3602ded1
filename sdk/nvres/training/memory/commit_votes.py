"""A vote that the GPUs take among themselves, in turn with the work that the CPU has queued.

Each GPU reads whether its rank's gate is open, and adds the vote's number if so. The sum is right
only if all of them got there with open gates, so before any of nvres's aborts, and alive. That
proves that the collectives before it were sound.
"""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from nvres import device
from nvres.torch_private.training_state import count_step_hooks, identities, norms
from nvres.training.state.objects import Objects
from nvres.training.state.values import is_dtensor, parameters_of

MAX_VOTES_AHEAD = 4
"""How many undecided votes the CPU may have queued."""
_OUR_HOOKS = 3


class CommitVotes:
    """Only `cast` and `wait` call the device. The rest read what it writes to pinned memory."""

    def __init__(self, index: int, group: Any) -> None:
        """With no group, a GPU votes alone, which proves only that its own gate was open."""
        self.count = 0
        self._gpu, self.group = device.initialized(), group
        self._size = group.size() if group else 1
        self._device = torch.device(device.accelerator_type(), index)
        self._decided: deque[Any] = deque(maxlen=MAX_VOTES_AHEAD + 1)
        with self._gpu.device(index):
            self._shared = torch.tensor([1, 0, 0], device="cpu").pin_memory()
            # Twice the number of votes passed, plus 1 once a vote has failed. It is one word, so
            # that it can't be read half written.
            self._tally = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._is_open, self._reached, self._seen_tally = self._shared.split(1)
        self._words = self._shared.numpy()

    @property
    def passed(self) -> int:
        """How many votes have passed. None passes after one has failed."""
        return int(self._words[2]) // 2

    @property
    def has_failed(self) -> bool:
        return bool(self._words[2] % 2)

    @property
    def may_pass(self) -> bool:
        """Whether the last vote has passed or still can, given that the gate is now closed."""
        return int(self._words[1]) == self.count and not self.has_failed

    @property
    def is_capturing(self) -> bool:
        return bool(self._gpu.is_current_stream_capturing())

    def close(self) -> None:
        """Makes the votes that the device has not yet reached fail, on all ranks."""
        self._words[0] = 0

    def cast(self) -> Tensor:
        """Queues a vote. Returns a tensor on the device that says whether it passed."""
        number = self.count = self.count + 1
        with self._gpu.device(self._device.index):
            # This precedes reading the gate, so `may_pass` can tell if the gate closed in time.
            self._reached.copy_(torch.full_like(self._tally, number), non_blocking=True)
            total = self._is_open.to(self._device, non_blocking=True) * number
            if self._size > 1:
                dist.all_reduce(total, group=self.group)
            passes: Tensor = (total == number * self._size) & (self._tally == 2 * (number - 1))
            self._tally = torch.where(passes, self._tally + 2, self._tally | 1)
            self._seen_tally.copy_(self._tally, non_blocking=True)
            decided = self._gpu.Event()
            decided.record(self._gpu.current_stream(self._device.index))
        self._decided.append(decided)
        return passes

    def wait(self, ahead: int = 0) -> None:
        """Waits until at most `ahead` votes are undecided."""
        if self.count - self.passed > ahead and len(self._decided) > ahead:
            self._decided[-1 - ahead].synchronize()


class UpdateSkipper:
    """Has the GPU skip an update whose vote fails, so that the CPU need not wait for the result.

    A fused optimizer does nothing where `found_inf` is set, which is how GradScaler skips updates.
    That is sound only while nothing else changes the weights. Tensor versions show such a change at
    any step, unless it is made through `.data`, so the first step's values are compared too. After
    an abort, `Rollback` finds any change that was missed.
    """

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self.is_on = False
        self._optimizer: Any = optimizer
        self._parameters = parameters
        self._scaler_flag: Tensor | None = None
        self._has_updated = self._is_proven = self._is_ruled_out = False
        self._versions = self._list_versions()
        self._norms = norms(parameters)

    @classmethod
    def of(cls, objects: Objects) -> "UpdateSkipper | None":
        optimizers, parameters = objects.optimizers, objects.parameters
        if len(optimizers) != 1 or type(optimizer := optimizers[0]) not in (Adam, AdamW, SGD):
            return None
        # A model with no part in the optimizer, such as a moving average, is updated by hand.
        trained = set(parameters_of(optimizer))
        models = map(parameters_of, objects.modules.values())
        if any(model and trained.isdisjoint(model) for model in models):
            return None
        if any(map(is_dtensor, parameters)) or len({each.device for each in parameters}) != 1:
            return None
        fused = all(group.get("fused") for group in optimizer.param_groups)
        return cls(optimizer, parameters) if fused and not parameters[0].is_cpu else None

    @property
    def is_possible(self) -> bool:
        if self._is_ruled_out or not self._is_proven:
            return False
        fused = all(group.get("fused") for group in self._optimizer.param_groups)
        return fused and count_step_hooks(self._optimizer) == _OUR_HOOKS

    def begin(self, passes: Tensor) -> None:
        flag = (~passes).float().squeeze()
        theirs = self._scaler_flag = getattr(self._optimizer, "found_inf", None)
        self.is_on = True
        self._optimizer.found_inf = flag if theirs is None else flag.maximum(theirs.to(flag))

    def end(self) -> None:
        if self.is_on:
            self.is_on = False
            self._optimizer.found_inf = self._scaler_flag
            if self._scaler_flag is None:
                del self._optimizer.found_inf

    def note_update(self) -> None:
        if not self._is_ruled_out:
            self._has_updated, self._versions = True, self._list_versions()
            if not self._is_proven:
                self._norms = norms(self._parameters)

    def note_boundary(self) -> None:
        if self._has_updated and not self._is_proven:
            self.look_for_other_changes()
            self._is_proven = not self._is_ruled_out

    def look_for_other_changes(self) -> None:
        """Rules skipping out for good if the weights have changed since the last update."""
        self._is_ruled_out = (
            self._is_ruled_out
            or self._versions != self._list_versions()
            or not (self._is_proven or torch.equal(self._norms, norms(self._parameters)))
        )

    def _list_versions(self) -> list[tuple[int, object]]:
        values = (value for state in self._optimizer.state.values() for value in state.values())
        return identities([*self._parameters, *(v for v in values if isinstance(v, Tensor))])
