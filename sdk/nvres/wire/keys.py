"""CurveZMQ key pairs, all derived one way from a single secret."""

import hashlib
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from nvres.wire.discovery import home, memory_file, private_folder, refresh
from nvres.wire.errors import NvresError, UsageError

_SECRET = "nvres1-secret-"
_VIEW = "nvres1-view-"
_LENT = "NVRES_LENT_KEY"


@dataclass(frozen=True)
class KeyPair:
    public: bytes
    private: bytes = field(repr=False)

    @classmethod
    def of(cls, raw_private: bytes) -> "KeyPair":
        private = z85.encode(raw_private)
        return cls(zmq.curve_public(private), private)


@dataclass(frozen=True)
class Keys:
    """What one key text unlocks. A view-only key has neither `server` nor `control`."""

    text: str = field(repr=False)
    view_only_text: str = field(repr=False)
    server_public: bytes
    viewer: KeyPair
    server: KeyPair | None = None
    control: KeyPair | None = None

    @property
    def client(self) -> KeyPair:
        return self.control or self.viewer


def load_keys() -> Keys:
    """Read NVRES_KEY, or else the secret in the home folder, which is made on first use."""
    if text := os.environ.get("NVRES_KEY"):
        return parse_key(text, "NVRES_KEY")
    path = home() / "secret"
    try:
        if not path.exists():
            refresh(path.parent)
        if not path.exists():
            _create_secret(path)
        return parse_key(path.read_text(errors="replace"), str(path))
    except OSError as error:
        raise NvresError(
            f"cannot use the secret {path} ({error.strerror}); "
            "set NVRES_HOME to a writable folder, or NVRES_KEY to the output of `nvres key`"
        ) from None


_cached_keys: dict[tuple[str | None, ...], Keys] = {}


def job_keys() -> Keys:
    """The keys for a job's processes. They are cached, in case the home folder is deleted."""
    settings = tuple(map(os.environ.get, ("NVRES_KEY", "NVRES_HOME")))
    if settings not in _cached_keys:
        _cached_keys[settings] = _borrow() or load_keys()
    return _cached_keys[settings]


def lend_keys() -> dict[str, str]:
    """An environment variable that gives this process's keys to its workers, while it lives.

    It holds a path and not the secret, because scripts print their environment.
    """
    text = job_keys().text
    try:
        file = memory_file()
        os.write(file, text.encode())
    except OSError:
        return {}  # The workers can still read the secret in the home folder.
    return {_LENT: f"/proc/{os.getpid()}/fd/{file}"}


def _borrow() -> Keys | None:
    with suppress(KeyError, OSError, UsageError):
        if (path := Path(os.environ[_LENT])).is_file():
            with path.open(errors="replace") as file:
                return parse_key(file.readline(256), _LENT)
    return None


def parse_key(text: str, source: str) -> Keys:
    text = text.strip()
    prefix, _, digits = text.rpartition("-")
    raw = b""
    with suppress(ValueError):
        raw = bytes.fromhex(digits)
    if (f"{prefix}-", len(raw)) == (_VIEW, 64):
        server_public = z85.encode(raw[32:])
        return Keys(text, text, server_public, KeyPair.of(raw[:32]))
    if (f"{prefix}-", len(raw)) != (_SECRET, 32):
        raise UsageError(f"{source} holds no nvres key; use what `nvres key` prints")
    server, control, viewer = (
        hmac.digest(raw, role, hashlib.sha256) for role in (b"server", b"control", b"viewer")
    )
    pair = KeyPair.of(server)
    view_only = _VIEW + (viewer + z85.decode(pair.public)).hex()
    return Keys(text, view_only, pair.public, KeyPair.of(viewer), pair, KeyPair.of(control))


def _create_secret(path: Path) -> None:
    # Ranks race here. Linking a complete file lets exactly one win, even over NFS.
    with tempfile.NamedTemporaryFile("w", dir=private_folder()) as draft:
        draft.write(f"{_SECRET}{secrets.token_hex(32)}\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
