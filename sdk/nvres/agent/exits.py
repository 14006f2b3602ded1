"""The exit of a process that need not be our child."""

import fcntl
import os
import struct
from contextlib import suppress

from nvres.wire.processes import is_zombie, stat_of

_EXIT_STATUS = 49
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8


def open_pidfd(pid: int) -> int | None:
    """Readable once the process has exited. None where the kernel or Python is too old."""
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):
        return None


def exit_code_of(pid: int, pidfd: int | None) -> int | None:
    """Known until the parent reaps it, and afterwards from Linux 6.15."""
    stat = stat_of(pid)
    if stat and is_zombie(stat):
        return os.waitstatus_to_exitcode(int(stat[_EXIT_STATUS]))
    if pidfd is not None:
        with suppress(OSError):
            info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            known, status = struct.unpack("Q52xi", info)
            if known & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None
