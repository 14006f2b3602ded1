import time
from itertools import count

import pytest
from msgspec.structs import replace

from nvres.wire.nodes import Exited, Outcome
from nvres.wire.telemetry import Health
from nvres.wire.views import Finding, RankView, Restart
from nvres_collector.diagnosis import deaths
from nvres_collector.journal import host_store, layout
from nvres_collector.journal.archive import Retention
from tests.simulation.job import Job
from tests.simulation.world import World
from tests.support.journals import START, event, record, snapshot, state

HOSTS = tuple(f"n{n}" for n in range(8))
DAY = 86_400


@pytest.fixture
def run():
    """Records a run of 100 s, after all earlier ones. Each host has two ranks."""
    numbers = count(1)

    def add(hosts=HOSTS, faults=(), slow=None, events=(), ok=True, days_ago=1, **fields):
        number = next(numbers)
        name, began = f"llama-{number}", time.time() - days_ago * DAY + 200 * number
        views = tuple(
            RankView(rank=n, initial_rank=n, host=hosts[n // 2], pid=n, state="active")
            for n in range(2 * len(hosts))
        )
        restarts = tuple(
            replace(each, generation=n, time=began + 20 + n, state="done", seconds=1)
            for n, each in enumerate(faults, 1)
        )
        snapshots = [
            replace(
                snapshot(began - START + at, name, len(views), started=began, step=at, **fields),
                ranks=views,
                findings=(slow,) if slow else (),
            )
            for at in (10, 100)
        ]
        outcome = Outcome(ok)
        job = state(name, started=began, ended=True, restarts=restarts, outcome=outcome)
        job = replace(job, members=replace(job.members, active_world_size=len(views)))
        timeline = [
            replace(each, number=n, time=began + 30 + n) for n, each in enumerate(events, 1)
        ]
        snapshots[-1] = replace(snapshots[-1], restarts=restarts)
        return record(job, snapshots, timeline)

    return add


def verdict(word, *hosts, ranks=()):
    return replace(event(0, text="the reason", verdict=word, hosts=hosts), ranks=ranks)


def fault(death, host, hosts=HOSTS):
    """With the real diagnosis, on the host's first rank."""
    return Restart(
        generation=0,
        time=0,
        cause="died",
        ranks=(2 * hosts.index(host),),
        hosts=(host,),
        detail=death.detail,
        finding=death.finding,
        blames_host=death.blames_host,
    )


def raised(text):
    return deaths.of_exception(text, None, None, is_echo=False)


def exited(code, **fields):
    return deaths.of_exit(Exited(1, code, **fields), None, peers_grow=False)


def slow(*ranks, kind="slow_rank", **more):
    return Finding(kind=kind, ranks=ranks, cost=0.3, summary="it is slow", advice="", **more)


def turned(places):
    return HOSTS[places:] + HOSTS[:places]


def bad(nvres):
    result = nvres("hosts", "--bad")
    assert result.code == 0
    return result.out


def standing(nvres, host):
    return next(each for each in nvres("hosts", "--json").json["hosts"] if each["host"] == host)


def test_without_a_bad_host_the_list_is_empty(nvres, run):
    assert (bad(nvres), nvres("hosts").out) == ("", "")
    run(), run(HOSTS[:2])
    assert bad(nvres) == ""
    found = [standing(nvres, host) for host in ("n0", "n7")]
    assert [(each["runs"], round(each["seconds"])) for each in found] == [(2, 200), (1, 100)]


@pytest.mark.parametrize("word", ["failed_preflight", "failed_check"])
@pytest.mark.parametrize(
    "repair", [{}, {"ok": False, "events": [verdict("passed_preflight", "n3")]}]
)
def test_a_verdict_lists_a_host_until_it_has_done_well(nvres, run, word, repair):
    run(events=[verdict("passed_preflight", "n3"), verdict(word, "n3"), verdict(word, "spare")])
    run(HOSTS[:3]), run(ok=False)
    assert bad(nvres) == "n3,spare\n"
    assert "in llama-1, the reason" in nvres("hosts").out
    run(**repair)
    assert bad(nvres) == "spare\n"
    assert standing(nvres, "n3")["why"].startswith("has since")


def test_what_its_run_took_back_counts_for_nothing(nvres, run):
    for places in range(3):
        returned = [verdict("evicted", "n3"), verdict("given_back", "n3")]
        flapped = [verdict("failed_check", "n4"), verdict("passed_check", "n4")]
        first = 2 * turned(places).index("n3")
        run(turned(places), slow=slow(first, first + 1), events=returned + flapped)
    assert bad(nvres) == ""
    found = standing(nvres, "n3")
    assert (found["evictions"], found["slow_seconds"], found["why"]) == (0, 0, None)


@pytest.mark.parametrize(
    "death",
    [
        raised("ValueError: the batch is empty"),
        raised("OutOfMemoryError: CUDA out of memory"),
        raised("CUDA error: device-side assert triggered"),
        exited(-9, oom_kills=1),
        exited(-9),
        exited(-15),
        exited(3),
    ],
    ids=lambda death: death.detail,
)
def test_a_bug_a_lack_of_memory_and_a_kill_list_no_host(nvres, run, death):
    for places in range(3):
        run(turned(places), [fault(death, "n3", turned(places))])
    assert bad(nvres) == ""


def test_a_crash_has_to_follow_the_host_and_not_the_rank(nvres, run):
    for _ in range(3):
        run(faults=[fault(exited(-11), "n3")] * 2)
    assert bad(nvres) == ""
    found = standing(nvres, "n3")
    assert found["faults"] == {"died": 6} and "it may be the script" in found["why"]
    for places in (1, 2):
        run(turned(places), [fault(exited(-11), "n3", turned(places))])
    assert bad(nvres) == "n3\n"


def test_among_many_crashes_two_on_one_host_are_chance(nvres, run):
    for places, host in enumerate(["n1", "n5", "n3", "n3"]):
        run(turned(places), [fault(exited(-11), host, turned(places))])
    assert bad(nvres) == "" and "may be chance" in standing(nvres, "n3")["why"]


@pytest.mark.parametrize(
    "trouble",
    [
        {"faults": [fault(raised("CUDA error: uncorrectable ECC error"), "n3")]},
        {"slow": slow(6, 7)},
        {"slow": slow(6, suspect="hardware")},
        {"events": [verdict("evicted", "n3", ranks=(6, 7))]},
    ],
)
def test_what_no_script_causes_is_enough_in_two_runs(nvres, run, trouble):
    run(**trouble)
    assert bad(nvres) == ""
    run(**trouble)
    assert bad(nvres) == "n3\n"
    run(ok=False, events=[verdict("passed_preflight", "n3")])
    assert bad(nvres) == "n3\n"
    run()
    assert bad(nvres) == ""


def test_a_lone_fault_does_not_hide_that_a_host_is_slow(nvres, run):
    run(slow=slow(6, 7)), run(slow=slow(6, 7)), run(faults=[fault(exited(-11), "n3")])
    assert bad(nvres) == "n3\n"


@pytest.mark.parametrize(
    "trouble",
    [
        {"slow": slow(6, 7, kind="slow_input")},
        {"slow": slow(0)},
        {"slow": slow(6, 7, suspect="profiler")},
        {"events": [verdict("evicted", "n3", ranks=(6,))]},
        {"slow": slow(0, 1), "hosts": HOSTS[:1]},
        {"events": [verdict("failed_check", host) for host in HOSTS[:5]]},
        {"events": [verdict("failed_preflight", *HOSTS)]},
        {"events": [verdict("failed_check", "n3")], "simulated": True},
        {"events": [verdict("failed_check", "n0")], "job": "demo", "hosts": HOSTS[:1]},
        {"events": [verdict("failed_check", "n3")], "days_ago": 31},
    ],
)
def test_these_list_no_host(nvres, run, trouble):
    for _ in range(3):
        run(**trouble)
    assert bad(nvres) == ""


def test_names_are_short_and_safe_for_a_shell(nvres, run):
    odd = ["a b", "$(reboot)", "x,n0", "n[0-9]", "*", "-x", "n0\n", "\x1b[2J", "localhost"]
    failed = ["gpu1.example.org", "pod.a", "10.0.0.7", *odd]
    others = ("pod.b", "gpu1", *(f"other{n}" for n in range(12)))
    run(others), run(others[2:], events=[verdict("failed_preflight", *failed)])
    result = nvres("hosts", "--bad")
    assert result.out == "10.0.0.7,gpu1,pod.a\n"
    assert result.err.count("is left out") == len(odd)
    assert standing(nvres, "gpu1.example.org")["runs"] == 2
    assert "\x1b" not in nvres("hosts").out + result.err


def test_a_host_is_remembered_after_its_journal_is_removed(nvres, run):
    path = run(events=[verdict("failed_check", "n3")])
    Retention(cap=2**20, seconds=1).remove_old_runs(time.time() + DAY, ())
    assert not path.exists() and bad(nvres) == "n3\n"
    Retention(cap=2**20, seconds=1).remove_old_runs(time.time() + 366 * DAY, ())
    assert nvres("hosts", "--json").json["hosts"] == []


def test_a_journal_is_read_again_only_when_it_has_changed(nvres, run, monkeypatch):
    read, summarise = [], host_store.summarise
    monkeypatch.setattr(host_store, "summarise", lambda j: read.append(j.path.stem) or summarise(j))
    run(), run()
    assert (bad(nvres), bad(nvres), read) == ("", "", ["llama-1", "llama-2"])
    late = replace(verdict("failed_check", "n3"), number=9, time=time.time())
    record(state("llama-2", ended=True), events=[late])
    assert (bad(nvres), read[2:]) == ("n3\n", ["llama-2"])


def test_a_damaged_file_is_named_and_left_out(nvres, run, home):
    run(events=[verdict("failed_check", "n3")])
    run().write_text("no journal")
    bad(nvres)
    for name in ("llama-1", "gone"):
        (home / f"hosts/{name}.summary").write_text("no summary")
    result = nvres("hosts", "--bad")
    assert (result.code, result.out, result.err.count("\n")) == (0, "n3\n", 2)
    assert "llama-2.sqlite" in result.err and "gone.summary" in result.err


def test_a_summary_of_a_later_format_is_named_and_left_out(nvres, run, home):
    run(), bad(nvres)
    (home / "hosts/later.summary").write_bytes(layout.pack({"format": 2, "hosts": "reshaped"}))
    assert "later.summary was written by a newer nvres" in nvres("hosts").err


def training(**options):
    job = Job(World(seed=0), 3, **options)
    assert job.world.run(10, until=lambda: job.is_stepping(0))
    return job


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_real_control_marks_a_lost_host_so_that_it_counts(nvres, run, wrapped):
    job = training(launcher={"min_nodes": 2, "max_nodes": 2, "max_restarts": 1}, wrapped=wrapped)
    job.nodes[1].die()
    assert job.world.run(60, until=lambda: job.is_stepping(1))
    for _ in range(2):
        events = [each for _, each in job.world.events]
        run(("host0", "host1"), job.world.state.restarts.history, events=events)
    assert bad(nvres) == "host1\n"


def test_the_real_control_holds_only_checks_of_hardware_against_a_host(nvres, run):
    job = training()
    for rank, check, status in [
        (0, "FaultCounter", "fail"),
        (0, "cuda", "fail"),
        (1, "nic", "fail"),
        (1, "nic", "pass"),
        (2, "nvlink", "fail"),
        (3, "nvlink", "fail"),
        (3, "nvlink", "pass"),
    ]:
        job.ranks[rank].post(Health(check, status))
        job.world.run(2)
    run(("host0", "host1", "host2"), events=[each for _, each in job.world.events])
    assert bad(nvres) == "host1\n"
