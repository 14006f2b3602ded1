"""What `nvres exec` tells the processes of its command, and the socket on which they call it.

They call to say that nvres is on in them, or why it is not. Rank 0 also says which job it is of,
and `nvres exec` then starts that job's collector, which so outlasts the command.
"""

import os
import socket
import struct
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from nvres.wire.session import JobRef

VARIABLE = "NVRES_EXEC"
"""`auto/site/sitecustomize.py` knows this name and the socket's too, since it has no nvres."""
_SETTINGS = ("NVRES_HOME", "NVRES_KEY", "NVRES_COLLECTOR")
_CALL_SECONDS = 5.0
_MOST_BYTES = 64 * 1024
_CREDENTIALS = struct.Struct("iII")


class ExecSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    flags: tuple[str, ...] = ()
    """As they were given, for `nvres-run`. The next ones are what a rank needs of them."""
    watch: bool = True
    keep_progress: bool = False
    logs: bool = True
    share_logs: bool = False
    evict_stragglers: bool = False
    max_restarts: int = 0
    hang_timeout: float | None = None
    notify: str = ""
    """The URLs for alerts, sealed by `job_urls`. They are not among the flags."""
    attempt: int = 0
    job_key: str = ""
    """When the command runs again, so that its new ranks join the job of the old ones."""

    def environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}

    @classmethod
    def find(cls) -> "ExecSettings | None":
        text = os.environ.get(VARIABLE)
        return msgspec.json.decode(text, type=cls) if text else None


class Call(msgspec.Struct, frozen=True, omit_defaults=True):
    problem: str = ""
    is_launcher: bool = False
    """It is `nvres-run`, which sees to its job itself."""
    job: JobRef | None = None
    """Only rank 0 gives this and the rest."""
    host: str = ""
    single_node: bool = False
    variables: dict[str, str] = {}
    """The rank's settings of nvres, which a shell script may have changed."""


def call_exec(call: Call) -> None:
    """Returns when `nvres exec` has acted on it, and at once if that runs on another host."""
    if settings := ExecSettings.find():
        variables = {n: os.environ[n] for n in _SETTINGS if call.job and n in os.environ}
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
            caller.settimeout(_CALL_SECONDS)
            caller.connect(_address(settings.id))
            if _is_own_user(caller):
                caller.send(msgspec.json.encode(replace(call, variables=variables)))
                caller.recv(1)


def listen(id: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(_address(id))
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def read_call(caller: socket.socket) -> Call | None:
    """None unless the job's own user has sent one. Closing the socket is the answer."""
    with suppress(OSError, msgspec.DecodeError):
        caller.settimeout(_CALL_SECONDS)
        if _is_own_user(caller):
            return msgspec.json.decode(caller.recv(_MOST_BYTES), type=Call)
    return None


def _address(id: str) -> str:
    return f"\0nvres/exec/{id}"


def _is_own_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
