"""What a release stored still opens, and what it offered is still there.

Each folder here is from record.py. tests/test_examples.py runs the examples in them.
"""

import json
import shutil
from pathlib import Path

import pytest
import zmq

from nvres.wire import codec, discovery
from nvres.wire.keys import load_keys
from nvres.wire.sockets import Dial
from tests.releases import surface
from tests.support.cli import nvres
from tests.support.collectors import start_collector

HERE = Path(__file__).parent
HELLO_OF_WIRE_1 = (
    b"\x01\x95\x88\xa4type\xa5Hello\xa3job\x82\xa3key\xa1k\xa4name\xa3job\xa4host\xa1h\xa4node\xa1n"
    b"\xabincarnation\x01\xacinitial_rank\x00\xaaworld_size\x01\xa3pid\x01\x00\x00\x00\x00"
)


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("*/surface.json")))
def release(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "release")


def without_new_fields(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_fields(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_fields, now, then))
    return now


@pytest.mark.parametrize("command", ["status", "report", "events"])
def test_its_journal_gives_the_json_that_it_printed(release, command):
    code, out, err = nvres(command, str(release / "journal.sqlite"), "--json")
    assert code == 0, err
    now = [json.loads(line) for line in out.splitlines()]
    then = [json.loads(line) for line in (release / f"{command}.json").read_text().splitlines()]
    assert without_new_fields(now, then) == then


def test_its_journal_gives_the_timings_that_it_printed(release):
    _, out, _ = nvres("report", str(release / "journal.sqlite"), "--csv")
    assert out.splitlines() == (release / "timings.csv").read_text().splitlines()


def test_its_checkpoint_holds_what_it_had_trained(release, start_job):
    trained = json.loads((release / "trained.json").read_text())
    job = start_job(HERE / "job.py", 2, args=[str(release / "checkpoints"), str(trained["step"])])
    assert job.wait() == [0, 0]
    [line] = (line for line in job.ranks[0].output.splitlines() if line.startswith("{"))
    assert json.loads(line) == trained | {"source": "checkpoint"}


def test_its_keys_open_a_collector_that_refuses_its_ranks_in_plain_words(
    release, home, monkeypatch
):
    home.mkdir(mode=0o700)
    shutil.copy(release / "sample-secret", home / "secret")
    view_key = (release / "sample-view-key").read_text()
    assert nvres("key", "--view-only")[1] == view_key
    collector = start_collector()
    with zmq.Context() as context:
        dial = Dial(context, collector.address, load_keys())
        dial.socket.send(HELLO_OF_WIRE_1)
        reason = codec.decode_answer(dial.socket.recv()).reason
        dial.close()
    assert "wire version 1 is not supported" in reason and "install the same nvres" in reason

    monkeypatch.setenv("NVRES_KEY", view_key)
    monkeypatch.setenv("NVRES_COLLECTOR", str(collector.address))
    code, out, err = nvres("jobs", "--json")
    assert (code, json.loads(out)["jobs"], err) == (0, [], "")


def test_its_connection_file_is_read(release, home):
    (home / "collectors").mkdir(parents=True)
    shutil.copy(release / "connection.json", home / "collectors" / "job.json")
    written, read = json.loads((release / "connection.json").read_text()), discovery.look_up("job")
    assert {field: getattr(read, field) for field in written} == written


def test_its_names_arguments_and_flags_are_still_there(release):
    then = json.loads((release / "surface.json").read_text())
    names, flags = surface.names(), surface.flags()
    assert then["names"].keys() - names.keys() == set()
    changed = {
        name: (parameters, names[name])
        for name, parameters in then["names"].items()
        if not accepts_the_same_calls(names[name], parameters)
    }
    assert changed == {}
    for command, released in then["flags"].items():
        assert set(released) <= set(flags[command]), command


def accepts_the_same_calls(now, then):
    positional = [each for each in then if not each.startswith("*")]
    added = [each for each in now if each not in then]
    return (
        now[: len(positional)] == positional
        and set(then) <= set(now)
        and all(each.endswith("=") for each in added)
    )
