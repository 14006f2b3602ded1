"""Connection files: how ranks and a bare `nvres-top` find a collector."""

import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from nvres.wire.address import Address
from nvres.wire.home import home, private_folder
from nvres.wire.processes import birth_of

_FOLDER = "collectors"


class ConnectionFile(msgspec.Struct, frozen=True):
    version: int
    host: str
    port: int
    machine: str
    pid: int
    born: int = 0

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)

    @property
    def is_local(self) -> bool:
        return self.machine == socket.gethostname()

    @property
    def is_stale(self) -> bool:
        """Known to be of no use from here. One that isn't may still be dead: ask it."""
        if not self.is_local:
            return self.address.is_loopback
        return birth_of(self.pid) != self.born


def chosen() -> Address | None:
    """The collector that the user names, in place of any that is announced."""
    text = os.environ.get("NVRES_COLLECTOR")
    return Address.parse(text, "NVRES_COLLECTOR") if text else None


def announce(name: str, address: Address, pid: int) -> None:
    """`name` is the job's key for a collector started for one job."""
    born = birth_of(pid) or 0
    content = ConnectionFile(1, address.host, address.port, socket.gethostname(), pid, born)
    folder = private_folder(_FOLDER)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
        draft.write(msgspec.json.encode(content))
    Path(draft.name).replace(_path(name))


def withdraw(name: str, pid: int) -> None:
    """Remove the file, unless a newer collector has taken it over."""
    if (found := look_up(name)) and found.pid == pid:
        with suppress(OSError):
            _path(name).unlink()


def look_up(name: str) -> ConnectionFile | None:
    try:
        found = msgspec.json.decode(_path(name).read_bytes(), type=ConnectionFile)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return found if found.version == 1 else None


def announced() -> list[ConnectionFile]:
    """The collectors that may be alive."""
    files = (look_up(path.stem) for path in sorted((home() / _FOLDER).glob("*.json")))
    return [found for found in files if found and not found.is_stale]


def _path(name: str) -> Path:
    return home() / _FOLDER / f"{name}.json"
