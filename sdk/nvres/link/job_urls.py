"""Gets the URLs of `--notify` from a launcher to the hellos that take them to the collector.

Scripts print and upload their environment and arguments, and anyone can run `ps`. So a launcher
takes the URLs out of both, and hands them on sealed with the job's key. Unlike an inherited file,
that also reaches the ranks that `nvres exec -- srun` starts on other hosts.
"""

import base64
import hmac
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from nvres.link.exec_socket import ExecSettings
from nvres.log import warn_once
from nvres.wire import alert_urls, limits
from nvres.wire.alert_urls import VARIABLE
from nvres.wire.errors import UsageError
from nvres.wire.keys import job_keys
from nvres.wire.nodes import NodeHello
from nvres.wire.restarts import Hello

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

_SEALED = "sealed-"
_taken: list[str] = []


def hide() -> None:
    """A launcher calls this before it forks. `sys.argv` stays as it is, to be parsed."""
    _taken.extend(os.environ.pop(VARIABLE, "").split())
    alert_urls.blank_in_this_process()


def accept(from_flags: Iterable[str]) -> str:
    """Checks all of the job's URLs, and returns them sealed. Empty if there are none."""
    _taken[:] = alert_urls.checked([*from_flags, *_inherited()])
    return _seal(" ".join(_taken)) if _taken else ""


def for_hello(hello: Hello | NodeHello) -> tuple[str, ...]:
    """Where no launcher has checked them, it is the collector that tells of a bad one."""
    if isinstance(hello, Hello) and hello.launched:
        return ()  # Its agent brings them.
    try:
        urls = tuple(dict.fromkeys(_inherited()))
        if len(urls) > limits.ALERT_URLS or max(map(len, urls), default=0) > limits.URL_CHARS:
            alert_urls.checked(urls)  # The collector would refuse the whole hello.
        return tuple(url.encode(errors="replace").decode() for url in urls)
    except UsageError as error:
        if isinstance(hello, Hello) and hello.initial_rank == 0:
            warn_once("notify", f"{error}. Training goes on, and may send no alerts.")
        return ()


def _inherited() -> list[str]:
    under_exec = ExecSettings.find()
    words = [*_taken, *os.environ.get(VARIABLE, "").split()]
    words += under_exec.notify.split() if under_exec else ()
    return [url for w in words for url in (_unseal(w).split() if w.startswith(_SEALED) else [w])]


def _seal(text: str) -> str:
    return _SEALED + _cipher().encrypt(text.encode()).decode()


def _unseal(word: str) -> str:
    from cryptography.fernet import InvalidToken

    try:
        return _cipher().decrypt(word.removeprefix(_SEALED).encode(errors="replace")).decode()
    except InvalidToken:
        raise UsageError(
            "the URLs for alerts cannot be read, since `nvres exec` had another key than this "
            "process; set NVRES_HOME or NVRES_KEY before `nvres exec`, and not inside its command"
        ) from None


def _cipher() -> "Fernet":
    from cryptography.fernet import Fernet  # Only a job with alerts pays for the import.

    key = hmac.digest(job_keys().text.encode(), b"alert urls", "sha256")
    return Fernet(base64.urlsafe_b64encode(key))
