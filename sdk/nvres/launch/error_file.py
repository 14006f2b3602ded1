"""Why a worker died, left for its launcher in torchelastic's error file and beside it."""

import faulthandler
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import astuple, replace

from nvres.rank import faults
from nvres.wire import limits
from nvres.wire.locations import Location, location, own_line
from nvres.wire.nodes import Exited
from nvres.wire.stacks import waits_for_peers
from nvres.wire.text import clip

VARIABLE = "TORCHELASTIC_ERROR_FILE"
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def record_crashes() -> None:
    """Have a fatal signal, such as SIGSEGV, leave the Python stack."""
    if (path := os.environ.get(VARIABLE)) and not faulthandler.is_enabled():
        with suppress(OSError):
            crash = os.open(_crash_file(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            faulthandler.enable(crash)


def record_exception(error: BaseException) -> None:
    if not isinstance(error, SystemExit):
        fault = faults.describe(error, generation=0)
        record(fault.summary, fault.traceback, fault.secondary, fault.location)
    elif isinstance(error.code, str):
        record(error.code, line=faults.origin(error))


def record(
    summary: str, traceback: str = "", secondary: bool = False, line: Location | None = None
) -> None:
    """Writes the file in the form that torch's `@record` does."""
    if path := os.environ.get(VARIABLE):
        details = {
            "py_callstack": traceback,
            "timestamp": str(int(time.time())),
            "echo": secondary,
            "location": line and astuple(line),
        }
        with suppress(OSError):
            Path(path).write_text(
                json.dumps({"message": {"message": summary, "extraInfo": details}})
            )


def set_aside(path: str) -> None:
    """What an earlier worker left must not be taken for its replacement's."""
    with suppress(OSError):
        if Path(path).is_file():
            Path(path).replace(Path(path).with_suffix(".earlier.json"))


def read(path: str) -> Exited:
    """What is known of a worker's end, but for its incarnation and its exit code."""
    exited, crash = Exited(0), ""
    with suppress(OSError, ValueError):
        crash = _crash_file(path).read_text(errors="replace")
        if not crash:
            _crash_file(path).unlink()
    with suppress(OSError, ValueError, LookupError, TypeError):
        message = json.loads(Path(path).read_text())["message"]
        summary = message if isinstance(message, str) else str(message["message"])
        exited = Exited(0, summary=clip(summary.strip().partition("\n")[0], limits.LINE_CHARS))
        details = message["extraInfo"]
        traceback = clip(str(details["py_callstack"]), limits.TEXT_CHARS)
        exited = replace(exited, traceback=traceback, secondary=details.get("echo") is True)
        exited = replace(exited, location=location(*details["location"]))
    return exited if exited.traceback or not crash else _with_crash(exited, crash)


def _crash_file(error_file: str) -> Path:
    return Path(error_file).with_name("crash.txt")


def _with_crash(exited: Exited, crash: str) -> Exited:
    """Keeps the thread that crashed. If that runs no Python, it keeps the main one, the last."""
    heading, *threads = re.split(r"\n+(?=(?:Current t|T)hread 0x)", crash)
    current = [each for each in threads if each.startswith("Current")]
    thread = (current or threads or [""])[-1]
    frames = [location(file, int(line), name) for file, line, name in _FRAME.findall(thread)]
    # The innermost frame comes first, so the launcher's own are the last.
    ours = thread.find(f'  File "{Path(__file__).with_name("program.py")}"')
    return replace(
        exited,
        traceback=clip(f"{heading}\n\n{thread[:ours] if ours >= 0 else thread}", limits.TEXT_CHARS),
        location=own_line(frames[::-1]),
        aborted_waiting=not current and waits_for_peers(frame.file for frame in frames),
    )
