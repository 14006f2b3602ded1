"""Tells what kind of death a rank's was, and whether its host may be at fault."""

import re
from signal import Signals
from typing import NamedTuple

from nvres.wire.locations import Location
from nvres.wire.memory import MemoryGrowth
from nvres.wire.nodes import Exited
from nvres.wire.text import counted, duration, size
from nvres.wire.views import Finding

_CRASHES = (Signals.SIGSEGV, Signals.SIGABRT, Signals.SIGBUS, Signals.SIGILL, Signals.SIGFPE)
_OUT_OF_MEMORY = re.compile(r"^(OutOfMemoryError|MemoryError)|out of memory|can't allocate memory")
_OF_HARDWARE = re.compile(r"\bECC\b|NVLink|\bXid\b")
_OF_HOST = re.compile(
    rf"^AcceleratorError|CUDA (driver )?error|CUBLAS_|CUDNN_|{_OF_HARDWARE.pattern}"
    r"|Input/output error|Stale file handle|No space left on device"
)
_OF_SCRIPT = re.compile(
    r"device-side assert|illegal memory access|misaligned address|no kernel image"
    r"|invalid (device ordinal|configuration|argument)"
)
_LOST_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")
_OF_GPU = re.compile(r"^OutOfMemoryError|CUDA|HIP|XPU")
_SAME_AGAIN = "A restart won't help: it would grow again."


class Death(NamedTuple):
    detail: str
    finding: Finding
    """Its ranks and its summary are filled in from the restart's record."""
    blames_host: bool


def _death(
    detail: str,
    reason: str,
    advice: str,
    location: Location | None,
    *,
    helps: bool | None = None,
    of_host: bool = False,
    evidence: tuple[str, ...] = (),
) -> Death:
    finding = Finding(
        kind="death",
        reason=reason,
        summary=detail,
        advice=advice,
        location=location,
        evidence=evidence,
        restart_helps=helps,
        suspect="hardware" if of_host and _OF_HARDWARE.search(detail) else None,
    )
    return Death(detail, finding, of_host)


def of_exception(
    detail: str, location: Location | None, growth: MemoryGrowth | None, *, is_echo: bool
) -> Death:
    if is_echo:
        advice = "No rank is known to have caused this. Check the network, and the hosts' logs."
        return _death(detail, "collective", advice, location)
    if _OUT_OF_MEMORY.search(detail):
        if growth and (growth.of == "gpu") == bool(_OF_GPU.search(detail)):
            advice = f"Stop keeping what that line makes. {_SAME_AGAIN}"
            place, lines = growth.location or location, (_grown(growth),)
            return _death(detail, "out_of_memory", advice, place, helps=False, evidence=lines)
        advice = "Use smaller batches or activation checkpointing, or free the memory of others."
        return _death(detail, "out_of_memory", advice, location)
    if _LOST_WORKER.search(detail):  # Its signal is handled on whichever line the rank is on.
        advice = "A loader's worker died. Look for a lack of memory or /dev/shm, or for its crash."
        return _death(detail, "exception", advice, None)
    if _OF_HOST.search(detail) and not _OF_SCRIPT.search(detail):
        advice = "Restart. If it happens again on that host, leave it out and have it checked."
        return _death(detail, "exception", advice, location, helps=True, of_host=True)
    advice = "Mend that error. A restart helps only if its cause was a passing one."
    return _death(detail, "exception", advice, location)


def of_exit(exited: Exited, growth: MemoryGrowth | None, *, peers_grow: bool) -> Death:
    """`growth` is the rank's last report, if its memory was still growing."""
    detail, location, code = exited.in_words(), exited.location, exited.code
    if exited.secondary or (exited.summary and exited.traceback and code and code > 0):
        return of_exception(detail, location, growth, is_echo=exited.secondary)
    if code is None:
        advice = "Look at its host and at the kernel's log there."
        return _death(detail, "killed", advice, None, helps=True, of_host=True)
    if code >= 0:
        return _death(detail, "exit", "Its output should say why it exited.", location)
    if -code in _CRASHES:
        advice = "Native code crashed. If it recurs on other hosts too, the software is at fault."
        return _death(detail, "crashed", advice, location, of_host=not exited.aborted_waiting)
    growth = growth if growth and growth.of == "host" and _is_fatal(growth) else None
    if code == -Signals.SIGKILL and (growth or exited.oom_kills):
        return _killed_for_memory(exited, growth, peers_grow)
    advice = "Something outside the job ended it: see the scheduler's and the kernel's logs."
    lines = _kill_count(exited) if code == -Signals.SIGKILL else ()
    return _death(detail, "killed", advice, None, helps=True, of_host=True, evidence=lines)


def _is_fatal(growth: MemoryGrowth) -> bool:
    """A little growth, far from any known limit, explains no kill."""
    return 4 * growth.grown >= growth.used or growth.free is None or growth.free <= growth.grown


def _killed_for_memory(exited: Exited, growth: MemoryGrowth | None, peers_grow: bool) -> Death:
    detail = f"{exited.in_words()}, {'' if exited.oom_kills else 'probably '}out of host memory"
    lines = _kill_count(exited)
    if growth is None:
        advice = "Give the job more memory, or use fewer loader workers or smaller batches."
        return _death(detail, "out_of_memory", advice, None, helps=False, evidence=lines)
    detail += f": {_grown(growth)}{'' if peers_grow else ', while its peers stayed flat'}"
    what = "what that line makes" if growth.location else "every step's tensors"
    advice = f"Stop keeping {what}. {_SAME_AGAIN}"
    return _death(detail, "out_of_memory", advice, growth.location, helps=False, evidence=lines)


def _grown(growth: MemoryGrowth) -> str:
    return (
        f"it had grown by {size(growth.grown)} in {duration(growth.seconds)} to {size(growth.used)}"
    )


def _kill_count(exited: Exited) -> tuple[str, ...]:
    if exited.oom_kills is None:
        return ("its cgroup keeps no count of kills for memory",)
    return (f"its cgroup counted {counted(exited.oom_kills, 'kill')} for memory at the time",)
