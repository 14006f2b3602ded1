"""Runs a function on every rank: in the launcher's processes, in this one, or in new ones."""

import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing as mp

import nvres
from nvres.wire.address import Address, reserved_port
from nvres.wire.errors import NvresError


def launched_as() -> tuple[int, int, int] | None:
    """Rank, world size and local rank, if a launcher started this process."""
    env = os.environ
    for rank, size, local in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        # One Slurm task is a place to start processes from.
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
        ranks = mp.start_processes(_rank, arguments, count, join=False, start_method=start_method)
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


def _rank(rank: int, work: Callable[[], Any], count: int, master: Address, outcome: Path) -> None:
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
        nvres.shutdown()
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
