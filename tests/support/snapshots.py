"""What an agent holds, as seen from outside."""

from contextlib import suppress
from pathlib import Path

import psutil

from nvres.wire.snapshots import read_header
from tests.support.waiting import until


def agent_among(processes):
    """`processes` is a function that lists them."""

    def find():
        for process in processes():
            with suppress(psutil.Error):
                if "nvres.agent" in process.cmdline():
                    return process
        return None

    return until(find, "an agent")


def buffers_of(process):
    """The path of each complete snapshot that it holds, by rank and step."""
    found = {}
    for path in Path(f"/proc/{process.pid}/fd").glob("*"):
        with suppress(OSError):
            if "memfd:nvres " in str(path.readlink()):
                with path.open("rb") as file:
                    if header := read_header(file.fileno()):
                        found[header.rank, header.label.step] = path
    return found
