import csv
import io
import json
import math
import os
import random
import re
import socket
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import asdict, replace

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.nodes import Outcome
from nvres.wire.views import FaultCostView, Finding, Restart
from nvres_collector.control.status import RankTimings
from nvres_tui import live_jobs
from nvres_tui.output import restart_lines
from tests.support.journals import ADDRESS, START, event, record, snapshot, state, timings
from tests.support.zygote import ROOT

READERS = [["status"], ["events"], ["report"], ["report", "--csv"], ["explain"]]
NASTY = "[bold]\x1b[2J\x9b\u202e\r"


def slow_run():
    batches = [
        RankTimings("llama-1", 0, rank, timings(0, 60, slowdown=3 if rank == 3 else 1))
        for rank in range(4)
    ]
    return record(state(ended=True), [snapshot(6, step=60)], [event(1)], batches)


def test_a_name_means_the_latest_run_and_a_run_or_a_file_means_itself(nvres):
    first = record(state("llama-1", ended=True, outcome=Outcome(False, "out of memory")))
    record(state("llama-2", started=START + 100, ended=True))
    assert nvres("status", "llama", "--json").json["run"] == "llama-2"
    assert "the last one, llama" in nvres("status").err
    for name in ("llama-1", first):
        assert nvres("status", name).out.startswith("llama: failed\n")
    assert "out of memory" in nvres("report", "llama-1").out
    listed = nvres("jobs", "--json").json["jobs"]
    assert [(each["run"], each["state"], each["live"]) for each in listed] == [
        ("llama-2", "finished", False),
        ("llama-1", "failed", False),
    ]
    assert nvres("restart", "llama", "--yes").failed_with(1, "no job called 'llama' is running")


def test_a_file_where_a_job_is_expected_is_told_what_to_do(nvres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "timings.txt").touch()
    assert nvres("report", "timings.txt").failed_with(1, "`nvres report ./timings.txt`")
    assert nvres("restart", "llama.sqlite", "--yes").failed_with(2, "llama.sqlite is a journal")


def test_a_run_that_lost_its_collector_is_not_passed_off_as_running(nvres):
    died = Restart(generation=1, time=START + 6, cause="died", ranks=(1,))
    record(state(generation=1, restarts=[died]), [snapshot(5, step=50)])
    result = nvres("status", "llama", "--json")
    assert "does not answer" in result.err
    last = result.json
    assert (last["live"], last["state"], last["step"]) == (False, "restarting", 50)
    assert [each["cause"] for each in last["restarts"]] == ["died"]
    assert nvres("status", "llama").out.startswith("llama: restarting when last recorded")
    assert "no collector" in nvres("jobs").out


@pytest.mark.parametrize(
    ("cost", "line"),
    [
        (FaultCostView(rank=0, all_ranks=0), "A fault costs no step."),
        (FaultCostView(rank=1, all_ranks=1, host=1), "A fault costs up to 1 step."),
        (
            FaultCostView(rank=1, all_ranks=2, host=1200, why=f"NVRES_X is\n{NASTY}"),
            "A killed rank costs up to 1 step, a restart of all processes up to 2, "
            "and a lost host up to 1,200: NVRES_X is [bold]?[2J???.",
        ),
    ],
)
def test_status_says_what_a_fault_would_cost(nvres, cost, line):
    record(state(), [snapshot(5, fault_cost=cost)])
    assert line in nvres("status", "llama").out.splitlines()
    assert nvres("status", "llama", "--json").json["fault_cost"] == asdict(cost)


@pytest.mark.parametrize("since", [{"generation": 1}, {"ended": True}], ids=["restart", "end"])
def test_what_a_fault_would_cost_does_not_outlast(nvres, since):
    record(state(**since), [snapshot(5, fault_cost=FaultCostView(rank=1, all_ranks=1))])
    assert "fault" not in nvres("status", "llama").out
    assert nvres("status", "llama", "--json").json["fault_cost"] is None


def test_text_from_a_job_stays_text_and_nan_is_null(nvres):
    finding = Finding(kind="hang", summary=NASTY, advice=NASTY, evidence=(NASTY,))
    restart = Restart(generation=1, time=START, cause="died", hosts=(NASTY,), detail=NASTY)
    job = state(name=NASTY, ended=True, restarts=[replace(restart, state="failed")])
    last = snapshot(70, job=NASTY, findings=(finding,), loss=math.nan, notes=(NASTY,))
    record(job, [last], [event(1, text=NASTY + "\nforged", detail=NASTY)])
    for command in (["status"], ["events", "--details"], ["report"], ["jobs"]):
        for form in ([], ["--json"]):
            result = nvres(*command, *form)
            assert "[bold]" in result.out
            assert all(c == "\n" or c.isprintable() for c in result.out + result.err)
    assert nvres("events").out.count("\n") == 1
    assert nvres("events", "--json").json["text"] == NASTY + "\nforged"
    assert nvres("status", "--json").json["loss"] is None


def test_a_new_kind_of_finding_and_a_new_cause_of_restart_are_printed(nvres):
    leak = Finding(kind="memory_leak", ranks=(1,), summary="rank 1 grows", advice="Free it.")
    record(state(ended=True), [snapshot(at, findings=(leak,)) for at in (5, 6)])
    for command in ("status", "report"):
        assert re.search("memory_leak: rank 1 grows.*\n +Next: Free it.", nvres(command).out)
    restart = Restart(generation=1, time=START, cause="preempted", ranks=(1,), detail="by Slurm")
    assert restart_lines([restart], 1)[1].endswith("preempted on rank 1: by Slurm")


def test_exported_timings_read_back_to_the_same_finding(nvres, tmp_path):
    slow_run()
    exported = nvres("report", "llama", "--csv").out
    assert len(list(csv.DictReader(io.StringIO(exported)))) >= 4 * 60 * 3
    (path := tmp_path / "llama.csv").write_text(exported)
    for source in ("llama", path):
        found = nvres("report", source, "--json").json
        assert [(f["kind"], f["ranks"]) for f in found["findings"]] == [("slow_rank", [3])]
        assert found["restarts"] == []
        assert "slow_rank" in nvres("report", source).out


def test_a_file_that_cannot_be_scored_is_not_called_healthy(nvres, tmp_path):
    path = tmp_path / "alone.csv"
    path.write_text("step,rank,section,seconds\n" + "".join(f"{n},0,a,1\n" for n in range(30)))
    assert "No rank has a score" in nvres("report", path).out
    path.write_text("step,rank,section,seconds\n0,0,a,fast\n")
    assert nvres("report", path).failed_with(2, "line 2")


@pytest.mark.parametrize(
    ("name", "encoding", "has_note"),
    [("a", "cp1252", False), ("узел", "utf-8", False), ("узел", "cp1251", True)],
)
def test_a_note_says_when_a_file_is_read_as_windows_1252(nvres, tmp_path, name, encoding, has_note):
    path = tmp_path / "saved.csv"
    path.write_text(f"step,rank,section,seconds\n0,0,{name},1\n", encoding)
    result = nvres("report", path)
    assert (result.code, "was read as Windows-1252" in result.err) == (0, has_note)


def test_a_production_trace_names_its_slow_worker(nvres):
    trace = ROOT.parent / "shared/traces/slow-worker.csv"
    if not trace.exists():
        pytest.skip("the production traces are not beside this checkout")
    worst = nvres("report", trace, "--json").json["findings"][0]
    assert (worst["kind"], worst["ranks"]) == ("slow_rank", [0])


@pytest.mark.parametrize("trouble", ["newer", "cut short", "text", "other database"])
def test_an_unreadable_journal_is_explained_and_left_untouched(nvres, trouble):
    path = slow_run()
    if trouble in ("cut short", "text"):
        path.write_bytes(path.read_bytes()[:5000] if trouble == "cut short" else b"hello\n" * 100)
    else:
        with closing(sqlite3.connect(path)) as other:
            other.execute(f"PRAGMA {'user_version' if trouble == 'newer' else 'application_id'}=7")
    words = {"newer": "journal format 7", "other database": "not an nvres journal"}
    before = path.read_bytes()
    for command in READERS:
        for name in ("llama", "llama-1", path):
            assert nvres(*command, name).failed_with(2, words.get(trouble, "damaged"))
    assert path.name in nvres("jobs").err
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_damage_anywhere_gives_an_answer_or_one_line(nvres):
    path = slow_run()
    whole, chance, codes = path.read_bytes(), random.Random(1), set()
    filled = [n for n, byte in enumerate(whole) if byte]
    for _ in range(60):
        damaged = bytearray(whole)
        for place in chance.sample(filled, 8):
            damaged[place] = chance.randrange(256)
        path.write_bytes(damaged)
        for command in (["status"], ["events", "--json"], ["report", "--json"]):
            result = nvres(*command, path)
            assert result.code == 0 or result.failed_with(2, path.name)
            codes.add(result.code)
        assert path.read_bytes() == damaged
    assert codes == {0, 2}


def test_events_are_one_object_a_line(nvres):
    record(state(ended=True), events=[event(number) for number in range(1, 1501)])
    lines = nvres("events", "llama", "--json", "--follow").out.splitlines()
    assert [json.loads(line)["number"] for line in lines] == list(range(1, 1501))
    assert json.loads(lines[0])["schema"] == 1


def test_a_run_that_is_misspelt_or_left_out_is_not_said_to_be_stopped(nvres):
    record(state(ended=True))
    for words in (["compare", "llama", "lama"], ["report", "lama"]):
        assert nvres(*words).failed_with(1, "no job or past run is called 'lama'", "nvres jobs")
    for names in ([], ["llama"], ["llama"] * 3):
        assert nvres("compare", *names).failed_with(2, "name two runs")


def test_a_silent_collector_is_named_with_its_address_and_the_reason(nvres, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror

    record(state(), [snapshot(5)])
    address = Address(socket.gethostname(), ADDRESS.port)
    assert f"of llama, last at {address}, does not answer" in nvres("status", "llama").err
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setattr(live_jobs, "_CONNECT_SECONDS", 0)
    discovery.announce("llama", address, os.getpid())
    note = nvres("status", "llama").err
    assert f"of llama at {address} does not answer" in note and "does not resolve" in note
