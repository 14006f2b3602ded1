import sys

import pytest

from nvres.launch import options
from nvres.launch.exec import cli
from nvres.link import job_urls
from nvres.wire import alert_urls, limits
from nvres.wire.nodes import NodeHello
from nvres.wire.session import JobRef
from nvres_tui.cli import main
from tests.support.receivers import SECRET

URL = f"https://me:{SECRET}@example.invalid:8/{SECRET}?{SECRET}"
HELLO = NodeHello(job=JobRef("key", "job"), host="host", node="node")
COMMANDS = {
    "run": lambda words: options.parse([*words, "train.py"]),
    "exec": lambda words: cli.parse([*words, "--", "true"]),
    "collector": lambda words: main(["collector", "--bind=127.0.0.1:0", *words]),
}


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(job_urls, "_taken", [])


def test_labels():
    assert alert_urls.label(URL) == "https://example.invalid:8/..."
    assert alert_urls.label(f"slack://{SECRET}/a/b") == "slack://..."


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--notify", f"example.invalid/{SECRET}"], "such as https://HOST/PATH"),
        (["--notify", f"{URL} {SECRET}"], "without spaces"),
        (["--notify", f"https://me:{SECRET}/x@example.invalid/"], "host or port is not valid"),
        (["--notify", f"https:///{SECRET}"], "host or port is not valid"),
        (["--notify", f"{URL}é"], "not ASCII"),
        (["--notify", URL + "x" * limits.URL_CHARS], "longer than 2000"),
        (["--notify", f"slack://{SECRET}"], "alerts to slack://...: Apprise"),
        (["--notify", f"htp://example.invalid/{SECRET}"], "did you mean http://?"),
        (["--notify", URL, "--notify", f"{URL}é"], "(URL 2 of 2)"),
        ([f"--notify={URL}{n}" for n in range(17)], "at most 16"),
        (["--notify", URL, URL], "one URL|unexpected extra argument"),
        ([f"--notfy={URL}"], "--notfy"),
    ],
)
def test_a_mistake_is_refused_without_showing_the_secret(command, words, complaint, capsys):
    with pytest.raises(SystemExit) as exit:
        COMMANDS[command](words)
    said = "".join(capsys.readouterr())
    assert exit.value.code == 2 and SECRET not in said
    assert any(each in said for each in complaint.split("|")), said


def test_without_apprise_only_web_hooks_are_taken(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert COMMANDS["run"](["--notify", URL]).notify
    with pytest.raises(SystemExit):
        COMMANDS["run"](["--notify", f"slack://{SECRET}/a/b"])
    assert "pip install 'nvres[notify]'" in capsys.readouterr().err


def test_a_script_keeps_a_notify_flag_of_its_own():
    given = options.parse(["train.py", "--notify", "me"])
    assert (given.notify, given.training_script_args) == ("", ["--notify", "me"])


def test_exec_hands_urls_on_sealed_and_only_the_job_s_key_opens_them(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("NVRES_NOTIFY", f"{URL}3 {URL}1")
    settings, _ = cli.parse(["--notify", f"{URL}1", "--no-watch", f"--notify={URL}2", "--", "true"])
    [(name, value)] = settings.environment().items()
    assert settings.flags == ("--no-watch",) and SECRET not in value
    job_urls._taken.clear()
    monkeypatch.delenv("NVRES_NOTIFY")
    monkeypatch.setenv(name, value)
    assert job_urls.for_hello(HELLO) == (f"{URL}1", f"{URL}2", f"{URL}3")
    monkeypatch.setenv("NVRES_HOME", str(tmp_path / "other"))
    with pytest.raises(SystemExit):
        options.parse(["train.py"])
    assert "before `nvres exec`" in capsys.readouterr().err
