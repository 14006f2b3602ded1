"""`nvres logs` once the job has ended."""

from nvres.wire.views import LastLines, Restart
from nvres_tui.logs import deaths_in
from nvres_tui.output import local_time
from tests.support.journals import START, record, snapshot, state


def dead(rank, incarnation, line):
    return LastLines(
        rank=rank, initial_rank=rank, host="n0", incarnation=incarnation, lines=(line,)
    )


EVICTION = Restart(
    generation=1,
    time=START + 5,
    cause="operator",
    asked_by="--evict-stragglers",
    ranks=(1,),
    state="done",
    last_lines=(dead(1, 1, "step 120"),),
)
FAULT = Restart(
    generation=2,
    time=START + 9,
    cause="exception",
    ranks=(1,),
    state="done",
    last_lines=(dead(0, 2, "gloo"), dead(1, 3, "bad shard"), dead(2, 4, "gloo")),
)


def test_the_last_culprit_stands_alone_and_headings_tell_deaths_apart(nvres):
    record(state(ended=True, generation=2, restarts=[EVICTION, FAULT]), [snapshot(10)])
    result = nvres("logs")
    assert result.out == "[rank 1] bad shard\n"
    assert "more last lines are kept, of ranks 0-2; --rank R shows them" in result.err
    result = nvres("logs", "llama", "--rank=1")
    assert result.out == "step 120\nbad shard\n"
    evicted, failed, _ = result.err.splitlines()
    assert evicted.endswith(f"1 at {local_time(START + 5)} (asked by --evict-stragglers)")
    assert failed.endswith(f"generation 2 at {local_time(START + 9)} (exception on rank 1)")
    assert "died" not in evicted


def test_the_culprit_of_the_fault_that_ended_the_job_comes_last():
    fatal = (dead(2, 5, "out of memory"), dead(0, 6, "gloo"))
    facts = {"generation": 2, "outcome": "rank 2 on n0: killed\nNo more.", "last_lines": fatal}
    *_, (last, heading) = deaths_in(snapshot(20, restarts=(FAULT,), **facts)).items()
    assert last == fatal[0]
    assert heading.endswith("the job ended in generation 2 (rank 2 on n0: killed)")


def test_ranks_are_read_as_nvres_prints_them(nvres):
    record(state(ended=True, generation=2, restarts=[FAULT]), [snapshot(10)])
    for ranks in ("0,1", "0-1", "0-1, 7, 1"):
        assert nvres("logs", "--rank", ranks).out == "[rank 0] gloo\n[rank 1] bad shard\n"
    for flag in ("logs --rank", "profile -o x --ranks", "restart --exclude-rank"):
        for ranks, why in (("3-1", "such as 5"), ("0-9999", "at most"), ("0-9999999", "highest")):
            assert nvres(*flag.split(), ranks).failed_with(2, why)
