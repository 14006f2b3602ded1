"""Sends an alert to a web hook, or through Apprise. Nothing that comes out of here has the URL."""

import base64
import re
import socket
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import parse_qs, unquote_to_bytes, urlsplit

from msgspec import json

from nvres.wire import alert_urls
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import UsageError
from nvres_collector.alerts import wording
from nvres_collector.alerts.delivery import Failure
from nvres_collector.control.alert_log import Alert
from nvres_collector.control.state import JobState

_T = TypeVar("_T")
_TIMEOUT_SECONDS = 30
"""It is long, since a slow receiver that is asked again gets the alert twice."""
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
_STATUS_IN_LOG = re.compile(r"error=([1-5]\d\d)\b")
_NOTIFY_TYPES = {
    "finding": "warning",
    "restart": "warning",
    "failed": "failure",
    "cleared": "success",
    "finished": "success",
}


class Attempts:
    """Starts each try on a thread, and wakes the deciding thread as soon as one is over."""

    def __init__(self) -> None:
        self.wakeup, self._signal = socket.socketpair()
        self.wakeup.setblocking(False)

    def __call__(self, function: Callable[[], _T], name: str) -> BackgroundCall[_T]:
        call = BackgroundCall(function, name)
        BackgroundCall(lambda: call.wait() and self._signal.send(b"!"), name)
        return call

    def has_one_ended(self) -> bool:
        """Since the last call."""
        try:
            return bool(self.wakeup.recv(4096))
        except BlockingIOError:
            return False


class UrlReceiver:
    def __init__(self, url: str) -> None:
        self.label = alert_urls.label(url)
        # Apprise takes a while to load, and the job's end leaves no time for that.
        self._opened = BackgroundCall(lambda: _open(url), "receiver")

    def send(self, state: JobState, alert: Alert) -> Failure | None:
        try:
            return self._opened.result().send(state, alert)
        except UsageError as error:
            return Failure(str(error).removeprefix(f"cannot send alerts to {self.label}: "), True)
        except Exception as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, TimeoutError):
                return Failure("it does not answer")
            return Failure((isinstance(cause, OSError) and cause.strerror) or type(cause).__name__)


def _open(url: str) -> "_WebHook | _Service":
    alert_urls.check(url)
    return _WebHook(url) if alert_urls.is_web_hook(url) else _Service(url)


def _failure(status: int, retry_after: str = "") -> Failure:
    why = f"HTTP {status}"
    with suppress(ValueError):
        why += f" {HTTPStatus(status).phrase}"
    is_lasting = 300 <= status < 500 and status not in _PASSING
    return Failure(why, is_lasting, float(retry_after) if retry_after.isdecimal() else 0)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, and the alert would be lost in silence."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class _WebHook:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        user, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "nvres"}
        if user:
            credentials = unquote_to_bytes(user if ":" in user else f"{user}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        self._opener = urllib.request.build_opener(_NoRedirects)

    def send(self, state: JobState, alert: Alert) -> Failure | None:
        body = json.encode(wording.as_json(state, alert))
        request = urllib.request.Request(self._url, body, self._headers)
        try:
            self._opener.open(request, timeout=_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as error:
            with error:
                return _failure(error.code, error.headers.get("Retry-After", ""))
        return None


class _Service:
    """One of Apprise's. Those that page have an action "map", which lets good news resolve."""

    def __init__(self, url: str) -> None:
        service: Any = alert_urls.apprise_service(url)
        from apprise import Apprise, OverflowMode

        if service.overflow_mode == OverflowMode.UPSTREAM:  # Which may refuse a long text.
            service.overflow_mode = OverflowMode.TRUNCATE
        self._pages = "map" in service.template_args.get("action", {}).get("values", ())
        if self._pages and "action" not in parse_qs(url.partition("?")[2]):
            service.action = "map"
        self._resolves = self._pages and service.action == "map"
        self._apprise = Apprise(service)

    def send(self, state: JobState, alert: Alert) -> Failure | None:
        if not self._pages:
            return self._notify(alert, alert.title, alert.lines)
        # An incident is known by its title, so that has to be the same when it is resolved.
        for topic in alert.topics if self._resolves or not alert.is_good_news else ():
            title = wording.inert(f"{topic.replace('_', ' ')} in {state.run}")
            if failure := self._notify(alert, title, alert.lines):
                return failure
        return None

    def _notify(self, alert: Alert, title: str, lines: tuple[str, ...]) -> Failure | None:
        kind = _NOTIFY_TYPES[alert.event]
        with self._apprise.notify("\n".join(lines), title, kind, body_format="text") as result:
            if result:
                return None
            # Apprise gives the status only in its log, which may have the URL too.
            found = _STATUS_IN_LOG.search(" ".join(entry.message for entry in result.logs()))
        return _failure(int(found[1])) if found else Failure("Apprise could not deliver")
