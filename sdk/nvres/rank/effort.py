"""Tells whether a training thread that ends no step or section is getting on, or only polls."""

import ast
import linecache
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Literal

from nvres.rank.faults import stack_of
from nvres.torch_private import loaders
from nvres.wire.locations import Location, own_line

Effort = Literal["advancing", "working", "polling", "unknown"]
"""A save or a compile is "advancing". Other use of a CPU or of storage is only "working", since an
endless loop looks the same."""

_COMPILER_PATHS = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/utils/cpp_extension.py",
    "/triton/compiler/compiler.py",
)
_SAVING_PATHS = ("/torch/distributed/checkpoint/", "/torch/serialization.py")
_CHILD_WAIT_PATHS = ("/subprocess.py", "/selectors.py")
_BUSY_SHARE = 0.1
_WORKER_BUSY_SHARE = 0.005
_BYTES_PER_SECOND = 256_000
_MOST_WRITING_SECONDS, _MOST_COMPILING_SECONDS = 600.0, 3600.0
"""A loop that floods its log looks like a save, and one that spins on a hung GPU like a compile."""
_HARMLESS_CALL = re.compile(r"sleep|wait|print|info|debug|warning")
_MAY_END = re.compile(r"time|monotonic|perf_counter|now|deadline|\.(is_alive|done|poll|running)\(")
"""A test of the clock, or of the script's own thread or child."""


class EffortMeter:
    def __init__(self, thread_id: int) -> None:
        """`thread_id` is the kernel's."""
        self._thread_io = Path(f"/proc/self/task/{thread_id}/io")
        self._last: dict[object, tuple[float, float]] = {}
        self._began: float | None = None

    def measure(self, frame: FrameType | None, *, is_starting: bool = False) -> Effort:
        """Over the time since the last call, so the first call of a standstill tells little."""
        stack = stack_of(frame)
        files = [each.file for each in stack]
        read, written = _io(self._thread_io)
        is_reading = self._rate("read", read) > _BYTES_PER_SECOND
        is_writing = self._rate("written", written) > _BYTES_PER_SECOND
        any_thread_moves = self._rate("all", _moved_by(os.getpid())) > _BYTES_PER_SECOND
        self._began = self._began or time.monotonic()
        lasted = time.monotonic() - self._began
        if any(part in file for file in files for part in _SAVING_PATHS):
            return "advancing" if any_thread_moves else "unknown"
        if is_writing and lasted < _MOST_WRITING_SECONDS:
            return "advancing"
        if any(f.endswith(_COMPILER_PATHS) for f in files) and lasted < _MOST_COMPILING_SECONDS:
            return "advancing" if self._is_busy(None, _BUSY_SHARE) else "unknown"
        if worker := loaders.awaited_worker(frame):
            return "working" if self._is_busy(worker[1], _WORKER_BUSY_SHARE) else "polling"
        if is_reading or (is_starting and any_thread_moves):  # As in a model's download.
            return "working"
        if files and files[-1].endswith(_CHILD_WAIT_PATHS) and self._is_busy(None, _BUSY_SHARE):
            return "working"
        # It may poll for another thread or a child that is getting on.
        return "polling" if _polls(stack) and not self._is_busy(None, _BUSY_SHARE) else "unknown"

    def _is_busy(self, pid: int | None, share: float) -> bool:
        """Of a process and its children. None is this one."""
        import psutil  # Slow to import, and seldom needed.

        seconds = moved = 0.0
        with suppress(psutil.Error):
            parent = psutil.Process(pid)
            for process in (parent, *parent.children(recursive=True)):
                with suppress(psutil.Error, OSError):
                    seconds += _cpu_seconds(process.pid) + sum(process.cpu_times()[2:4])
                    moved += _moved_by(process.pid)
        rates = self._rate((pid, "cpu"), seconds), self._rate((pid, "io"), moved)
        return rates[0] > share or rates[1] > _BYTES_PER_SECOND

    def _rate(self, name: object, total: float) -> float:
        now = time.monotonic()
        then, before = self._last.get(name, (now - 1, total))
        self._last[name] = now, total
        return (total - before) / max(now - then, 0.5)

    def forget(self) -> None:
        self._last.clear()
        self._began = None


def _moved_by(pid: int) -> int:
    """The bytes read and written, less the source files that this thread reads for its stacks."""
    ours = _io(Path("/proc/thread-self/io")) if pid == os.getpid() else ()
    return sum(_io(Path(f"/proc/{pid}/io"))) - sum(ours)


def _cpu_seconds(pid: int) -> float:
    """By Linux's clock for that process. /proc counts in ticks, which miss a slow download."""
    return time.clock_gettime((~pid << 3) | 2)


def _io(path: Path) -> tuple[int, int]:
    """The bytes read and written so far. Some kernels keep no count."""
    try:
        _, read, _, written = path.read_text().split()[:4]
        return int(read), int(written)
    except (OSError, ValueError):
        return 0, 0


def _polls(stack: Sequence[Location]) -> bool:
    own = own_line(stack)
    return own is not None and own.line in _polling_lines(own.file)


@lru_cache(maxsize=16)
def _polling_lines(path: str) -> frozenset[int]:
    """The lines of `while` loops that only test a condition and sleep, and have no time limit."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.While) and _only_waits(node))
    return frozenset(n for loop in loops for n in range(loop.lineno, (loop.end_lineno or 0) + 1))


def _only_waits(loop: ast.While) -> bool:
    waits = False
    for node in ast.walk(loop):
        if isinstance(node, ast.While | ast.If):
            if _MAY_END.search(re.sub(r"timeout=", "", ast.unparse(node.test))):
                return False
            waits |= ".wait(" in ast.unparse(node.test)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            name = ast.unparse(node.value.func).rpartition(".")[2]
            if not _HARMLESS_CALL.fullmatch(name):
                return False
            waits |= name in ("sleep", "wait")
        elif isinstance(node, ast.stmt) and not isinstance(
            node, ast.Break | ast.Continue | ast.Pass | ast.Return | ast.Raise | ast.Try
        ):
            return False
    return waits
