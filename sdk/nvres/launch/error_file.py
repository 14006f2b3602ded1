"""Why a worker died, left for its launcher in torchelastic's error file and beside it."""

import faulthandler
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from nvres.rank import faults

VARIABLE = "TORCHELASTIC_ERROR_FILE"


def record_crashes() -> None:
    """Have a fatal signal, such as SIGSEGV, leave the Python stack."""
    if (path := os.environ.get(VARIABLE)) and not faulthandler.is_enabled():
        with suppress(OSError):
            crash = os.open(_crash_file(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            faulthandler.enable(crash, all_threads=False)


def record_exception(error: BaseException) -> None:
    if not isinstance(error, SystemExit):
        fault = faults.describe(error, generation=0)
        record(fault.summary, fault.traceback, fault.secondary)
    elif isinstance(error.code, str):
        record(error.code)


def record(summary: str, traceback: str = "", secondary: bool = False) -> None:
    """Writes the file in the form that torch's `@record` does."""
    if path := os.environ.get(VARIABLE):
        details = {"py_callstack": traceback, "timestamp": str(int(time.time())), "echo": secondary}
        with suppress(OSError):
            Path(path).write_text(
                json.dumps({"message": {"message": summary, "extraInfo": details}})
            )


def set_aside(path: str) -> None:
    """What an earlier worker left must not be taken for its replacement's."""
    with suppress(OSError):
        if Path(path).is_file():
            Path(path).replace(Path(path).with_suffix(".earlier.json"))


def read(path: str) -> tuple[str, str, bool]:
    """A summary, a traceback, and whether it is a collective's error. The texts may be empty."""
    secondary = False
    summary = traceback = crash = ""
    with suppress(OSError, ValueError):
        crash = _crash_file(path).read_text(errors="replace")
        if not crash:
            _crash_file(path).unlink()
    with suppress(OSError, ValueError, LookupError, TypeError):
        message = json.loads(Path(path).read_text())["message"]
        summary = message if isinstance(message, str) else str(message["message"])
        traceback = str(message["extraInfo"]["py_callstack"])
        secondary = message["extraInfo"]["echo"] is True
    return summary.strip().partition("\n")[0], traceback or _without_our_frames(crash), secondary


def _crash_file(error_file: str) -> Path:
    return Path(error_file).with_name("crash.txt")


def _without_our_frames(crash: str) -> str:
    """The innermost frame comes first, so the launcher's own are the last."""
    ours = crash.find(f'  File "{Path(__file__).with_name("program.py")}"')
    return crash[:ours] if ours >= 0 else crash
