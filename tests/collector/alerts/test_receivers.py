"""What really goes out, to servers on loopback."""

import json
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from nvres.wire.nodes import Outcome
from nvres.wire.session import JobRef
from nvres.wire.views import Finding
from nvres_collector.alerts import wording
from nvres_collector.alerts.delivery import Failure
from nvres_collector.control.alert_log import ToldFinding
from nvres_collector.control.job import Job
from nvres_collector.control.state import JobState
from nvres_collector.server.receivers import UrlReceiver
from tests.support.ports import free_port
from tests.support.receivers import SECRET, MailServer, WebHook

HOSTILE = "<!channel> @here <@U1> <at>bob</at> [x](http://e) *b* _i_ ~s~ `c` <b>h</b> &#64;all"
ACTIVE = ["<!", "@here", "<@", "<at>", "](", "*b*", "_i_", "~s~", "`c`", "<b>", "&#64;"]
JOB = Job(JobState("run-1", JobRef("key", f"{HOSTILE}\r\nBcc: x"), 0), 100)
FINDING = Finding(kind="hang", ranks=(1,), summary=HOSTILE, advice="Look.", id="hang-1")
TOLD = [ToldFinding(FINDING, ("node1",), 0)]
FOUND = wording.found(JOB, TOLD)


def send(url, alert=FOUND):
    return UrlReceiver(url).send(JOB.state, alert)


def is_inert(text):
    return "channel" in text and not [sign for sign in ACTIVE if sign in text]


@given(st.text("<>@*_~`[]()&#;|!\\:/ab1 \r\n"))
def test_markdown_finds_nothing_in_a_job_s_text(text):
    markdown = MarkdownIt("commonmark").enable("strikethrough")
    _, line, _ = markdown.parse(f"Found: {wording.inert(text)}")
    assert {token.type for token in line.children} == {"text"}
    assert not re.search("[<>@]", line.children[0].content)


def test_ordinary_words_stay_as_they_are():
    text = "rank 2 is in all_reduce of [8, 16] at train.py:31 (main) & waits"
    assert wording.inert(text) == text


def test_a_web_hook_gets_the_fixed_fields_with_safe_text_and_the_exact_finding():
    with WebHook() as hook:
        assert send(hook.url.replace("//", "//me:p%40ss@")) is None
    [(path, headers, body)] = hook.requests
    assert path == f"/hooks/{SECRET}?key={SECRET}"
    assert headers["Content-Type"] == "application/json"
    assert headers["Authorization"] == "Basic bWU6cEBzcw=="
    assert (body["schema"], body["run"], body["event"]) == (1, "run-1", "finding")
    assert (body["id"], body["job"]) == ("run-1/hang-1", JOB.state.ref.name)
    assert is_inert(body["text"]) and body["finding"]["summary"] == HOSTILE


@pytest.mark.parametrize(
    ("status", "failure"),
    [
        (204, None),
        (302, Failure("HTTP 302 Found", True, 7)),
        (404, Failure("HTTP 404 Not Found", True, 7)),
        (429, Failure("HTTP 429 Too Many Requests", False, 7)),
        (599, Failure("HTTP 599", False, 7)),
    ],
)
def test_what_each_status_means(status, failure):
    with WebHook(status, headers={"Retry-After": "7", "Location": "/elsewhere"}) as hook:
        assert send(hook.url) == failure and len(hook.requests) == 1


def test_no_failure_and_no_library_s_log_has_the_secret(caplog, capfd):
    caplog.set_level(logging.DEBUG)
    nobody = f"127.0.0.1:{free_port()}/{SECRET}"
    with WebHook(403) as hook:
        urls = f"http://{nobody}", f"json://{nobody}", hook.url.replace("http", "json")
        failures = [send(url) for url in (*urls, f"slack://{SECRET}")]
    assert failures[:3] == [
        Failure("Connection refused"),
        Failure("Apprise could not deliver"),
        Failure("HTTP 403 Forbidden", True),
    ]
    assert failures[3].is_lasting and SECRET not in f"{failures} {caplog.text} {capfd.readouterr()}"


def test_mail_has_no_html_of_the_job_s_and_no_further_header():
    with MailServer() as server:
        query = "from=a@example.com&to=b@example.com&mode=insecure"
        assert send(f"mailto://127.0.0.1:{server.port}?{query}") is None
    [mail] = server.mails
    assert is_inert(mail["Subject"]) and mail["Bcc"] is None
    bodies = [part.get_content() for part in mail.walk() if not part.is_multipart()]
    assert bodies and all(map(is_inert, bodies))


@pytest.fixture
def emitted(monkeypatch):
    """These services have fixed hosts, so each request stops before it gets to a socket."""
    import requests

    bodies = []

    def keep(session, request, **_):
        bodies.append(json.loads(request.body))
        response = requests.Response()
        response.status_code, response._content = 200, b"ok"
        return response

    monkeypatch.setattr(requests.Session, "send", keep)
    monkeypatch.setattr("apprise.URLBase.throttle", lambda *_, **__: None)
    return bodies


@pytest.mark.parametrize(
    "url",
    [
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ?blocks=yes",
        "workflows://teams.invalid/workflow/signature",
        f"discord://{'1' * 18}/{'t' * 64}",
        f"discord://{'1' * 18}/{'t' * 64}?format=markdown",
        "pagerduty://integration@apikey",
    ],
)
def test_a_service_gets_no_mention_and_no_markup(emitted, url):
    assert send(url) is None
    [body] = emitted
    assert is_inert(json.dumps(body, ensure_ascii=False))
    assert not re.search("mention|entities", json.dumps(body))


def test_good_news_resolves_an_incident_and_pages_nobody(emitted):
    url, long = "pagerduty://integration@apikey", replace(FOUND, lines=("x" * 600,) * 8)
    partly, wholly = (wording.cleared(JOB, TOLD, is_last_of_kind=last) for last in (False, True))
    for alert in (long, partly, wholly, wording.ended(JOB, Outcome(True))):
        assert send(url, alert) is None
    opened, closed = emitted
    assert (opened["event_action"], closed["event_action"]) == ("trigger", "resolve")
    assert opened["dedup_key"] == closed["dedup_key"] and len(opened["payload"]["summary"]) <= 1024
    assert send(f"{url}?action=trigger", wholly) is None and len(emitted) == 2
