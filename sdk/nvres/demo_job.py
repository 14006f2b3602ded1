"""The job behind `nvres demo`: real DDP with a slow rank, then a crash, then a hang.

Torch is imported once and the ranks are forked, since four imports would take four times as long.
SIGTERM makes the ranks finish at their next step. Rank 0 prints a line that begins "training on".
"""

import argparse
import ctypes
import itertools
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import nvres
from nvres import inprocess
from nvres.inprocess import rank_assignment
from nvres.wire.address import reserved_port

_FEATURES, _SAMPLES, _BATCH = 32, 4096, 64
_CHECKPOINT_EVERY = 20
_SECONDS_TO_FINISH = 3.0
_PR_SET_PDEATHSIG = 1


@dataclass
class _Faults:
    """What one rank does wrong. Times count from its first step, and each fault happens once."""

    forward_seconds: float
    crash_after: float | None
    hang_after: float | None
    began: float | None = None

    def inject(self, restarts: int, stopping: Callable[[], bool]) -> None:
        self.began = self.began or time.monotonic()
        elapsed = time.monotonic() - self.began
        if self.crash_after is not None and elapsed > self.crash_after:
            self.crash_after = None
            raise RuntimeError("corrupt sample in this batch (staged by the demo)")
        # Never before the crash, whose restart would end the hang unseen.
        if self.hang_after is not None and elapsed > self.hang_after and restarts:
            self.hang_after = None
            with nvres.section("read_shard", kind="input"):
                _read_from_stuck_file_server(stopping)


def _read_from_stuck_file_server(stopping: Callable[[], bool]) -> None:
    while not stopping():
        time.sleep(0.1)


class _Model(nn.Module):
    def __init__(self, forward_seconds: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(_FEATURES, 128), nn.ReLU(), nn.Linear(128, 1))
        self._forward_seconds = forward_seconds

    def forward(self, inputs: Tensor) -> Tensor:
        time.sleep(self._forward_seconds)  # Stands in for a large model, and spares the CPU.
        outputs: Tensor = self.layers(inputs)
        return outputs


def _batches(first_step: int) -> Iterator[list[Tensor]]:
    inputs = torch.randn(_SAMPLES, _FEATURES, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, :4].sin().sum(dim=1, keepdim=True) + inputs[:, 4:5] * inputs[:, 5:6]
    size, rank = dist.get_world_size(), dist.get_rank()
    starts = ((step * size + rank) * _BATCH % _SAMPLES for step in itertools.count(first_step))
    sampler = (slice(start, start + _BATCH) for start in starts)
    return iter(DataLoader(TensorDataset(inputs, targets), batch_size=None, sampler=sampler))


def _train(
    faults: _Faults,
    device: torch.device,
    backend: str,
    checkpoint: Path,
    stopping: Callable[[], bool],
    call: inprocess.CallWrapper,
) -> None:
    dist.init_process_group(backend, timeout=timedelta(days=2))
    model = _Model(faults.forward_seconds).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    done = 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = DistributedDataParallel(model)

    for step, (inputs, targets) in enumerate(_batches(done), start=done + 1):
        faults.inject(call.iteration, stopping)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(parallel(inputs.to(device)), targets.to(device))
        loss.backward()
        optimizer.step()
        nvres.step(work=_BATCH, number=step, loss=loss)
        if step % _CHECKPOINT_EVERY == 0:
            with call.atomic():
                if dist.get_rank() == 0:
                    draft = checkpoint.with_suffix(".draft")
                    torch.save((step, model.state_dict(), optimizer.state_dict()), draft)
                    draft.replace(checkpoint)
        votes_to_stop = torch.tensor(int(stopping()), device=device)
        dist.all_reduce(votes_to_stop)
        if votes_to_stop:
            break
    dist.destroy_process_group()


def _take_device(rank: int, ranks: int, wanted: str) -> tuple[torch.device, str]:
    """Returns this rank's device, and a description of all ranks' devices.

    Call it only after the fork, because a forked child cannot use its parent's CUDA.
    """
    kind = torch.accelerator.current_accelerator(check_available=True) if wanted != "cpu" else None
    if kind is None:
        if wanted == "gpu":
            raise SystemExit(f"torch {torch.__version__} finds no GPU; leave out --device gpu")
        return torch.device("cpu"), "the CPU"
    count = torch.accelerator.device_count()
    devices = f"{min(count, ranks)} {kind.type} device{'s' * (count > 1)}"
    if count < ranks:
        # NCCL does not support this, and a card in exclusive mode refuses it, so it is no default.
        if wanted == "auto":
            return torch.device("cpu"), f"the CPU (`--device gpu` has the ranks share {devices})"
        # NCCL lets ranks share a card only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        devices += f" that {ranks} ranks share"
    torch.get_device_module(kind).set_device(rank % count)
    return torch.device(kind.type, rank % count), devices


def _run_rank(
    rank: int, arguments: argparse.Namespace, checkpoint: Path, stopping: Callable[[], bool]
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    device, place = _take_device(rank, arguments.ranks, arguments.device)
    backend = arguments.backend or dist.get_default_backend_for_device(device)
    if not dist.is_backend_available(backend):
        raise SystemExit(f"torch {torch.__version__} has no {backend}; try --backend gloo")
    if rank == 0:
        print(f"training on {place}, with {backend}", flush=True)
    faults = _Faults(
        forward_seconds=0.12 if rank == arguments.slow_rank else 0.04,
        crash_after=arguments.crash_after if rank == 1 else None,
        hang_after=arguments.hang_after if rank == arguments.ranks - 1 else None,
    )
    nvres.watch()
    wrapper = inprocess.Wrapper(
        # Naming a policy lets the operator restart without a rank.
        rank_assignment=inprocess.Compose(
            rank_assignment.ActivateAllRanks(), rank_assignment.ShiftRanks()
        ),
        # So long that the hang waits for the operator.
        soft_timeout=timedelta(days=1),
        hard_timeout=timedelta(days=1, minutes=1),
    )
    wrapper(_train)(faults, device, backend, checkpoint, stopping)


def _supervise(arguments: argparse.Namespace, checkpoint: Path) -> int:
    context = multiprocessing.get_context("fork")
    stop = context.RawValue(ctypes.c_bool, False)
    signal.signal(signal.SIGTERM, lambda *_: setattr(stop, "value", True))
    ranks = [
        context.Process(target=_run_rank, args=(rank, arguments, checkpoint, lambda: stop.value))
        for rank in range(arguments.ranks)
    ]
    for process in ranks:
        process.start()
    while not stop.value and any(process.is_alive() for process in ranks):
        time.sleep(0.1)
    deadline = time.monotonic() + _SECONDS_TO_FINISH
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    return 0 if stop.value else 1


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--slow-rank", type=int, required=True)
    parser.add_argument("--crash-after", type=float, metavar="SECONDS")
    parser.add_argument("--hang-after", type=float, metavar="SECONDS")
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--backend")
    arguments = parser.parse_args()
    os.environ.update(MASTER_ADDR="127.0.0.1", WORLD_SIZE=str(arguments.ranks))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The default check would start CUDA.
    torch.optim.Adam([torch.zeros(1)])  # The first optimizer imports much of torch.
    with reserved_port() as port, tempfile.TemporaryDirectory(prefix="nvres-demo-") as folder:
        os.environ["MASTER_PORT"] = str(port)
        return _supervise(arguments, Path(folder, "checkpoint.pt"))


if __name__ == "__main__":
    raise SystemExit(_main())
