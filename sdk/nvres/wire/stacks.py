"""What a stack says that its thread is doing, and how to read another process's stack."""

import json
import linecache
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from traceback import FrameSummary, format_list

from nvres.wire import limits
from nvres.wire.hangs import Activity, Standstill
from nvres.wire.locations import Location, is_framework, location, own_line
from nvres.wire.text import clip

_COLLECTIVE_PATHS = (
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/graph.py",
    "/nvres/torch_private/group_restart.py",
    "/nvres/torch_private/gloo_setup.py",
    "/nvres/torch_private/training_calls.py",
    "/nvres/training/peers.py",
    "/nvres/training/memory/backups.py",
    "/nvres/training/snapshots/exchange.py",
)
"""A thread that stands still in one of these files is waiting for other ranks."""
_THREAD_WAIT_PATHS = ("/threading.py", "/nvres/wire/background.py", "/torch/_ops.py")
"""These files only wait or dispatch, so their caller says what for."""
_PLUMBING_PATHS = (
    "/bin/nvres-run",
    "/nvres/launch/",
    "/nvres/inprocess/",
    "/nvres/rank/interrupt.py",
    "/nvres/rank/restart/",
    "<frozen runpy>",
    "/runpy.py",
)
"""These files only start the script or its function, so tracebacks and stacks leave them out."""
_DEBUGGER_PATHS = ("/bdb.py", "/pdb.py", "/code.py")
_CREATING = frozenset({"init_process_group", "new_group", "split_group"})
_PROMPT = re.compile(r"(?<![\w.])input\(")
_READING_SECONDS = 2.0


def waits_for_peers(paths: Iterable[str]) -> bool:
    """`paths` are the files of a stack's frames, the innermost first."""
    path = next((each for each in paths if not each.endswith(_THREAD_WAIT_PATHS)), "")
    is_disk = "/torch/distributed/checkpoint/" in path
    return not is_disk and any(part in path for part in _COLLECTIVE_PATHS)


def is_plumbing(path: str) -> bool:
    return any(part in path for part in _PLUMBING_PATHS)


def standstill_of(stack: Sequence[Location], otherwise: Activity = "blocked") -> Standstill:
    """All that the stack alone tells. Its innermost frame comes last."""
    own = own_line(stack)
    inner = stack[max((n + 1 for n, each in enumerate(stack) if each is own), default=0) :]
    called = (f.function for f in inner if "/torch/" in f.file and f.function != "wrapper")
    return Standstill(_activity(stack) or otherwise, own, next(called, ""))


def _activity(stack: Sequence[Location]) -> Activity | None:
    if not stack or (stack[0].function == "_shutdown" and stack[0].file.endswith("/threading.py")):
        return "exiting"
    frames = [each for each in stack if is_framework(each.file)]
    if any(each.function == "destroy_process_group" and "/torch/" in each.file for each in frames):
        return "exiting"
    is_prompt = _PROMPT.search(linecache.getline(stack[-1].file, stack[-1].line))
    if is_prompt or any(each.file.endswith(_DEBUGGER_PATHS) for each in frames[-6:]):
        return "debugging"
    if waits_for_peers(each.file for each in reversed(stack)):
        return "creating_group" if any(f.function in _CREATING for f in frames) else "waiting"
    if any(each.file.endswith("/torch/utils/data/dataloader.py") for each in frames):
        return "loading"
    return None


def format_stack(stack: Sequence[Location]) -> str:
    if not stack:
        return "The training thread has ended.\n"
    shown = [*(each for each in stack[:-1] if not is_plumbing(each.file)), stack[-1]]
    summaries = [FrameSummary(each.file, each.line, each.function) for each in shown]
    return clip("".join(format_list(summaries)), limits.TEXT_CHARS)


def read_from_outside(pid: int) -> list[Location]:
    """The stack of the thread that holds the GIL, else the main one's. Raises OSError with why not.

    py-spy only reads the process's memory: it neither pauses nor signals it.
    """
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "dump", "--json", "--nonblocking", "--full-filenames", f"--pid={pid}"]
    try:
        done = subprocess.run(
            command, capture_output=True, timeout=_READING_SECONDS, stdin=subprocess.DEVNULL
        )
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
        # The interpreter lists its newest thread first.
        threads = json.loads(done.stdout)
        thread = next((each for each in threads if each["owns_gil"]), threads[-1])
        return [location(f["filename"], f["line"], f["name"]) for f in reversed(thread["frames"])]
    except (subprocess.TimeoutExpired, ValueError, LookupError) as error:
        raise OSError(f"py-spy gave no stack ({type(error).__name__})") from None
