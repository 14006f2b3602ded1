"""`Runner`, and how it starts its ranks: under a launcher, in this process, or in new ones."""

import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from nvres import api
from nvres.inprocess.wrapper import Wrapper
from nvres.rank.errors import JobAbort, RestartAbort
from nvres.rank.runtime import get_runtime
from nvres.training.resume import whole_number
from nvres.training.runner.loop import Display, RunnerLoop
from nvres.training.runner.settings import Context, RunnerSettings
from nvres.training.state.values import ObjectState, to_host
from nvres.wire.address import Address, reserved_port
from nvres.wire.errors import NvresError


@dataclass(frozen=True)
class RankResult:
    value: Any
    weights: dict[str, Any]


@dataclass(kw_only=True, eq=False)
class Runner(RunnerSettings):
    """Trains and evaluates with DDP, watched, and restarted in place after a fault.

    It joins the launcher that it is under, or else starts one process for each GPU. Its functions
    must then be defined at the top level of a module. A single rank runs in the calling process.

    Args:
        model: () gives the module.
        step: (model, batch) gives the batch's mean loss, or a dict of such means that has "loss".
        optimizer: (model) gives the optimizer.
        scheduler: (optimizer) gives a scheduler, which is stepped as `schedule_by` says.
            `ReduceLROnPlateau` gets the loss.
        train_loader, eval_loader: () gives a loader over the whole data set.
        hooks: An instance of a subclass of `Hooks`.
        seed: For the initial weights, the order of samples and all else.
        checkpoints: `Resume`'s folder. A run goes on from its newest checkpoint.
        progress, tensorboard, main_rank: The main rank alone shows a bar and a line for each
            epoch, and writes to the TensorBoard folder.
        processes, device: By default one for each GPU, or else one on the CPU.
        backend, init_method, address: By default NCCL or gloo, on a free local port. `address` is
            the master's `host:port`.
        sync_batch_norm: Batch norm over all ranks' samples, on CPUs too.
        ddp, resume, wrapper: Further arguments for DistributedDataParallel, Resume and Wrapper.
    """

    weights: dict[str, Any] | None = field(default=None, init=False, repr=False)
    """The model's state dict after the last training, on the CPU."""

    def train(self, epochs: int = 1) -> list[dict[str, float]]:
        """Train until that many epochs are done. Returns each one's means, as "train/NAME"."""
        return self._train(epochs, evaluates=False)

    def train_and_eval(self, epochs: int = 1) -> list[dict[str, float]]:
        """Like `train`, with an evaluation after each epoch, as "eval/NAME"."""
        return self._train(epochs, evaluates=True)

    def evaluate(self) -> dict[str, float]:
        """The means for `weights`, else for the newest checkpoint, else for the model as built."""
        self._require("eval_loader")
        outcome = self._run(partial(RunnerLoop.evaluate, weights=self.weights))
        return dict(outcome.value) if outcome else {}

    def _train(self, epochs: int, *, evaluates: bool) -> list[dict[str, float]]:
        self._require("optimizer", "train_loader", *["eval_loader"] * evaluates)
        epochs = whole_number("epochs", epochs, least=0)
        outcome = self._run(partial(RunnerLoop.train, epochs=epochs, evaluates=evaluates))
        self.weights = outcome.weights if outcome else None
        return list(outcome.value) if outcome else []

    def _require(self, *names: str) -> None:
        if missing := [name for name in names if getattr(self, name) is None]:
            raise NvresError(f"this needs Runner({missing[0]}=...)")

    def _run(self, task: Callable[[RunnerLoop], Any]) -> RankResult | None:
        gpus = 0 if self.device == "cpu" else torch.cuda.device_count()
        launched = _launched_as()
        count = launched[1] if launched else self.processes or gpus or 1
        self._check(count, gpus, is_launched=bool(launched))
        # `replace` copies the settings without the weights, which the ranks don't need.
        work = partial(
            _run_rank, replace(self), task, "cuda" if gpus else "cpu", main_only=not launched
        )
        if not launched:
            outcome: RankResult = run_ranks(work, count, self.address, self.start_method)
            return outcome
        if self.address:
            master = Address.parse(self.address, "address")
            os.environ.update(MASTER_ADDR=master.host, MASTER_PORT=str(master.port))
        return work()

    def _check(self, count: int, gpus: int, *, is_launched: bool) -> None:
        if self.main_rank >= count:
            raise NvresError(f"main_rank is {self.main_rank}, but there are only {count} ranks")
        if self.device == "cuda" and not gpus:
            raise NvresError('device="cuda", but torch finds no GPU; run `nvres doctor`')
        if 0 < gpus < count and not is_launched and self.backend != "gloo":
            raise NvresError(f'{count} processes need as many GPUs, not {gpus}; or device="cpu"')


def _run_rank(
    settings: RunnerSettings,
    task: Callable[[RunnerLoop], Any],
    device_type: str,
    *,
    main_only: bool,
) -> RankResult | None:
    """Runs one rank. Returns None on a spare, and with `main_only` on all but the main rank."""
    runtime = get_runtime()
    rank, size, local_rank = _launched_as() or (0, 1, 0)
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)

    def attempt() -> RankResult | None:
        context = _join_group(settings, device, runtime.progress.generation)
        tensorboard = settings.tensorboard if context.is_main else None
        try:
            display = Display(prints=context.is_main and settings.progress, tensorboard=tensorboard)
            with closing(display):
                loop = RunnerLoop(settings, context, display, runtime)
                value = task(loop)
        except NvresError as error:
            # A restart would meet the same error.
            raise JobAbort(str(error)) from error
        dist.destroy_process_group()
        if main_only and not context.is_main:
            return None
        return RankResult(
            value,
            ObjectState.of(loop.model).mapped(partial(to_host, runtime.progress)).state_dict(),
        )

    process = Context(rank, size, rank == settings.main_rank, device)
    settings.hooks.on_process_start(process)
    try:
        api.watch()
        outcome: RankResult | None = Wrapper(**settings.wrapper)(attempt)()
        return outcome
    except RestartAbort as stop:
        raise NvresError(str(stop).removeprefix("nvres: ")) from None
    finally:
        settings.hooks.on_process_end(process)


def _join_group(settings: RunnerSettings, device: torch.device, generation: int) -> Context:
    rank, size, _ = _launched_as() or (0, 1, 0)
    method = settings.init_method
    if method.startswith("file://") and generation:
        # An aborted group leaves its keys in the file.
        method += f".{generation}"
    backend = settings.backend or ("nccl" if device.type == "cuda" else "gloo")
    dist.init_process_group(backend, method, rank=rank, world_size=size)
    # The world may have shrunk.
    return Context(rank, size, rank == min(settings.main_rank, size - 1), device)


def _launched_as() -> tuple[int, int, int] | None:
    """Rank, world size and local rank, if a launcher started this process."""
    env = os.environ
    for rank, size, local in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        # A lone Slurm task is no launched job: Runner starts its own processes in it.
        if rank in env and size in env and (rank == "RANK" or env[size] != "1"):
            return int(env[rank]), int(env[size]), int(env.get(local, env[rank]))
    return None


def run_ranks(work: Callable[[], Any], count: int, address: str | None, start_method: str) -> Any:
    """Runs `work` on `count` ranks, and returns the result that is not None."""
    with reserved_port() as port:
        master = Address.parse(address, "address") if address else Address("127.0.0.1", port)
        if count > 1:
            return _in_new_processes(work, count, master, start_method)
        with _alone(_variables(0, 1, master)):
            return work()


def _in_new_processes(
    work: Callable[[], Any], count: int, master: Address, start_method: str
) -> Any:
    if start_method != "fork":
        _check_picklable(work)
    with tempfile.TemporaryDirectory(prefix="nvres-") as folder:
        outcome = Path(folder, "outcome")
        arguments = (work, count, master, outcome)
        ranks = mp.start_processes(
            _process_main, arguments, count, join=False, start_method=start_method
        )
        with _forwarding_sigterm(ranks.pids()) as terminated:
            try:
                # The others may still be saving when the first has obeyed SIGTERM.
                while not ranks.join(grace_period=30):
                    pass
            except mp.ProcessExitedException:
                if terminated.is_set():
                    raise SystemExit(128 + signal.SIGTERM) from None
                raise
        result = torch.load(outcome, weights_only=False)
    if isinstance(result, NvresError):
        raise result
    return result


def _process_main(
    rank: int, work: Callable[[], Any], count: int, master: Address, outcome: Path
) -> None:
    os.environ.update(_variables(rank, count, master))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // count))
    try:
        result = work()
    except NvresError as error:
        result = error
    if result is not None:
        mine = outcome.with_suffix(f".{rank}")
        torch.save(result, mine)
        mine.replace(outcome)


def _variables(rank: int, count: int, master: Address) -> dict[str, str]:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    place = {"MASTER_ADDR": master.host, "MASTER_PORT": master.port}
    return {name: str(value) for name, value in (numbers | place).items()}


@contextmanager
def _alone(variables: dict[str, str]) -> Iterator[None]:
    """Makes this process the only rank until the block ends."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        api.shutdown()
        for name in set(os.environ) - set(before):
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _forwarding_sigterm(pids: list[int]) -> Iterator[threading.Event]:
    terminated = threading.Event()

    def forward(*_: object) -> None:
        terminated.set()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    if threading.current_thread() is not threading.main_thread():
        yield terminated
        return
    previous = signal.signal(signal.SIGTERM, forward)
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check_picklable(work: Callable[[], Any]) -> None:
    try:
        pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise NvresError(
            f"Runner can't send its functions to new processes ({error}); "
            "define them at the top level of a module, or start the script with nvres-run"
        ) from None
