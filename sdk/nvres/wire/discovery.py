"""The home folder, and the connection files in it by which ranks and `nvres-top` find a collector.

The home folder also holds the secret and the journals.
"""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nvres.wire.address import Address
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.processes import birth_of, namespace

_FOLDER = "collectors"
_CONNECT_SECONDS = 1.0
_MOST_EARLIER = 100
_ABANDONED_SECONDS = 7 * 86_400
"""A collector renews its file far more often, unless it is paused."""


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    folder = Path(os.environ.get("NVRES_HOME") or Path(state, "nvres"))
    try:
        return folder.expanduser().absolute()
    except RuntimeError:
        raise UsageError(
            f"cannot find the folder {folder}, since {folder.parts[0]} is no known user's home; "
            "set NVRES_HOME to a writable folder"
        ) from None


def private_folder(name: str = "") -> Path:
    """A folder in the home, made for its owner alone if it is missing."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home() / name
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def refresh(folder: Path) -> None:
    """Call before looking for a file that another host may just have made in this folder.

    NFS remembers for up to a minute that a name was missing, unless its folder is opened anew.
    """
    with suppress(OSError):
        try:
            list(folder.iterdir())
        except FileNotFoundError:
            refresh(folder.parent)
            list(folder.iterdir())


def memory_file() -> int:
    """The descriptor of a nameless file, for what a job must keep whatever becomes of its home."""
    if hasattr(os, "memfd_create"):
        os.fchmod(descriptor := os.memfd_create("nvres"), 0o600)
        return descriptor
    # Some of conda's Pythons were built without it.
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())


class ConnectionFile(msgspec.Struct, frozen=True):
    version: int
    host: str
    port: int
    machine: str
    pid: int
    born: int = 0
    processes: str = ""
    """The namespaces in which `pid` and `born` hold. Empty if they are unknown."""
    network: str = ""
    claim: int = 1
    """Which of its job's collectors this is, if they can move."""
    earlier: tuple[str, ...] = ()
    """The addresses of those before it."""

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)

    @property
    def is_local(self) -> bool:
        """Whether the collector and this process share a loopback interface."""
        if self.network:
            return self.network == namespace("net")
        return self.machine == socket.gethostname()

    @property
    def is_alive(self) -> bool | None:
        """None if the collector's process can't be seen from here, so that it has to be asked."""
        is_here, seen = self.machine == socket.gethostname(), birth_of(self.pid) == self.born
        if is_here and not self.processes:
            return seen or None
        return seen if is_here and self.processes == _process_namespaces() else None

    @property
    def is_stale(self) -> bool:
        """Whether the collector is known to be dead, or out of reach from here."""
        is_near = self.is_local or self.machine == socket.gethostname()
        return self.is_alive is False or (self.address.is_loopback and not is_near)


def chosen() -> Address | None:
    """The collector that the user names, in place of any that is announced."""
    text = os.environ.get("NVRES_COLLECTOR")
    return Address.parse(text, "NVRES_COLLECTOR") if text else None


def announce(name: str, address: Address, pid: int, claim: int = 1) -> None:
    """Write a collector's file. For a collector that serves one job, `name` is the job's key."""
    new = _describe(address, pid)
    if (old := look_up(name)) and old.claim > claim:
        return
    if old and claim > 1:
        earlier = dict.fromkeys([*old.earlier, str(old.address)])
        new = replace(new, earlier=tuple(earlier)[-_MOST_EARLIER:])
    descriptor, draft = tempfile.mkstemp(dir=private_folder(_FOLDER))
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(msgspec.json.encode(replace(new, claim=claim)))
        Path(draft).replace(_path(name))
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def renew(name: str, address: Address, claim: int = 1) -> None:
    """Rewrite this process's file, to show that it lives or to replace a deleted or older one."""
    with suppress(OSError, NvresError):
        found = look_up(name)
        is_due = (
            not found or found.claim < claim or found.is_alive is False or _is_own(found, address)
        )
        if is_due and _path(name).parent.exists():
            announce(name, address, os.getpid(), claim)


def point_to(name: str, address: Address, claim: int) -> None:
    """For an agent, so that commands on its host find a collector that shares no home with it."""
    with suppress(OSError, NvresError):
        private_folder(_FOLDER)
    renew(name, address, claim)


def withdraw(name: str, address: Address) -> None:
    """Remove this process's file, unless a newer collector has taken it over."""
    with suppress(NvresError):
        if (found := _read(_path(name))) and _is_own(found, address):
            _remove(_path(name), found)


def moved_from(address: Address) -> Address | None:
    """Where the collector that was at this address is now."""
    return next((found.address for found in announced() if str(address) in found.earlier), None)


def look_up(name: str) -> ConnectionFile | None:
    refresh(_path(name).parent)
    return _read(_path(name))


def announced() -> list[ConnectionFile]:
    """The collectors that may be alive."""
    return [found for _, found in _files() if not found.is_stale]


def prune(silent: Address | None = None) -> None:
    """Remove the files of collectors that are gone. `silent` has just failed to answer."""
    for path, found in _files():
        with suppress(OSError):
            if _is_gone(found, found.address == silent, time.time() - path.stat().st_mtime):
                _remove(path, found)


def _is_gone(found: ConnectionFile, is_silent: bool, age: float) -> bool:
    if found.is_alive is not None:
        return not found.is_alive
    # A paused collector still accepts connections. Another host's refusal may be a firewall's.
    if is_silent and found.is_local:
        return _refuses(found.address)
    return (is_silent or found.is_stale) and age > _ABANDONED_SECONDS


def _refuses(address: Address) -> bool:
    try:
        socket.create_connection((address.host, address.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _process_namespaces() -> str:
    return namespace("pid", "time")


def _describe(address: Address, pid: int) -> ConnectionFile:
    machine, born = socket.gethostname(), birth_of(pid) or 0
    return ConnectionFile(
        1, address.host, address.port, machine, pid, born, _process_namespaces(), namespace("net")
    )


def _is_own(found: ConnectionFile, address: Address) -> bool:
    return replace(found, claim=1, earlier=()) == _describe(address, os.getpid())


def _files() -> Iterator[tuple[Path, ConnectionFile]]:
    folder, paths = home() / _FOLDER, []
    refresh(folder)
    with suppress(OSError):
        paths = sorted(folder.glob("*.json"))
    return ((path, found) for path in paths if (found := _read(path)))


def _read(path: Path) -> ConnectionFile | None:
    try:
        found = msgspec.json.decode(path.read_bytes(), type=ConnectionFile)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return found if found.version == 1 else None


def _remove(path: Path, content: ConnectionFile) -> None:
    if _read(path) == content:
        with suppress(OSError):
            path.unlink()


def _path(name: str) -> Path:
    return home() / _FOLDER / f"{name}.json"
