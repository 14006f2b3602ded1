"""The URLs of `--notify`. Most hold a secret, so no message shows more of one than its `label`."""

import logging
import os
import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from nvres.wire import limits
from nvres.wire.errors import UsageError
from nvres.wire.processes import blank_in_proc

if TYPE_CHECKING:
    from apprise import NotifyBase

VARIABLE = "NVRES_NOTIFY"
HELP = f"Send alerts to this web hook or Apprise URL. May be repeated. Also {VARIABLE}."
ONE_TO_A_FLAG = "--notify takes one URL; repeat the flag for each further one"
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,31})://\S*")
_AFTER_FLAG = re.compile(rb"\0--not(?:i|if|ify)?[=\0]([^\0]*)")
"""argparse also takes the beginning of a flag."""
_AFTER_VARIABLE = re.compile(rb"(?:^|\0)" + VARIABLE.encode() + rb"=([^\0]*)")
_LIBRARIES_THAT_LOG_URLS = ("apprise", "urllib3", "requests_oauthlib", "oauthlib")


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None and text.isprintable()


def is_web_hook(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def label(url: str) -> str:
    """As in "https://example.com/..." or "slack://...", where even the host is a token."""
    if is_web_hook(url) and _has_host(url):
        parts = urlsplit(url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/..."
    return without_secrets(url) if is_url(url) else "..."


def without_secrets(text: str) -> str:
    """For a message that may repeat a mistyped command line."""
    return _URL.sub(r"\1://...", text)


def blank_in_this_process() -> None:
    """For `ps` and for forked workers. `sys.argv` and `os.environ` stay as they are."""
    blank_in_proc(arguments=_AFTER_FLAG, environment=_AFTER_VARIABLE)
    words = _AFTER_FLAG.sub(b"", b"\0".join(map(os.fsencode, sys.orig_argv)))
    sys.orig_argv[:] = map(os.fsdecode, words.split(b"\0"))


def checked(urls: Iterable[str]) -> tuple[str, ...]:
    """Each URL once. Raises UsageError if nothing could be sent to one of them."""
    distinct = tuple(dict.fromkeys(urls))
    if len(distinct) > limits.ALERT_URLS:
        raise UsageError(f"--notify and {VARIABLE} may give at most {limits.ALERT_URLS} URLs")
    for number, url in enumerate(distinct, 1):
        try:
            check(url)
        except UsageError as error:
            which = f" (URL {number} of {len(distinct)})" * (len(distinct) > 1)
            raise UsageError(f"{error}{which}") from None
    return distinct


def check(url: str) -> None:
    if not is_url(url):
        raise UsageError(
            f"--notify and {VARIABLE} take URLs without spaces, such as https://HOST/PATH "
            "or slack://TOKEN/CHANNEL"
        )
    if len(url) > limits.URL_CHARS:
        raise _refusal(url, f"it is longer than {limits.URL_CHARS} characters")
    if not is_web_hook(url):
        apprise_service(url)
    elif not _has_host(url):
        raise _refusal(url, "its host or port is not valid; percent-encode a password in it")
    elif not url.isascii():
        raise _refusal(url, "it has characters that are not ASCII; percent-encode them")


def apprise_service(url: str) -> "NotifyBase":
    """Makes no connection. The first call takes half a second."""
    for name in _LIBRARIES_THAT_LOG_URLS:
        logger = logging.getLogger(name)
        logger.propagate = False
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())
    try:
        from apprise import Apprise
    except ImportError:
        why = "any URL but http:// and https:// needs Apprise; run `pip install 'nvres[notify]'`"
        raise _refusal(url, why) from None
    try:
        service = Apprise.instantiate(url)
    except Exception:  # Its text may repeat the URL.
        service = None
    if service is None:
        why = "Apprise has no such service, lacks a package for it, or finds the URL incomplete"
        raise _refusal(url, f"{why}; `apprise --dry-run -vv -b test URL` says which")
    return service


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 (It raises if that is no number.)
        return bool((parts.hostname or "").encode("idna"))
    except ValueError:
        return False


def _refusal(url: str, why: str) -> UsageError:
    scheme = url.partition(":")[0].lower()
    if not is_web_hook(url) and (meant := get_close_matches(scheme, ("http", "https"), 1, 0.75)):
        why = f"did you mean {meant[0]}://? If not, {why}"
    return UsageError(f"cannot send alerts to {label(url)}: {why}")
