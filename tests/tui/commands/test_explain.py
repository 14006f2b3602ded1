"""`nvres explain` on runs, and how the other commands show a finding."""

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from nvres.wire.locations import Location
from nvres.wire.nodes import Outcome
from nvres.wire.text import fold_stack
from nvres.wire.views import CollectiveView, Finding, Restart, StackGroup
from nvres_tui.ticket import ExplainedFinding, run_page
from tests.support.findings import IN_FLIGHT, MISMATCH
from tests.support.journals import START, event, record, snapshot, state
from tests.support.scenes import TRACEBACK, WAITING

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKS = [*"\\`*_[]()<>|~#!&;:-+=1. \nab\x1b", "```", "&amp;", "<b>", "[a](b)", "    ", "__a__"]


def hung_run():
    stacks = (StackGroup(ranks=(0, 1, 3), text=WAITING),)
    last = snapshot(9, step=20, state="hung", findings=(MISMATCH,), stacks=stacks)
    return record(state(ended=True, outcome=Outcome(False, "stopped by SIGTERM")), [last])


def test_the_page_of_a_hang_has_all_that_a_ticket_needs(nvres):
    path = hung_run()
    page = nvres("explain", "llama").out
    assert page == nvres("explain", path).out
    assert page.startswith("# llama: failed\n")
    for line in (
        "## Hang: mismatch",
        MISMATCH.summary,
        "- **Culprit:** rank 2 on n1",
        "- **Line:** /home/train.py:31 (main)",
        "| ranks 0-1, 3 | all_reduce | [68]  | train.py:42 (train) |",
        "- rank 2's loader ran out after 20 batches",
        "Give every rank as many batches, or use `model.join()`. A restart will not help.",
        "  [11 library frames, then torch/layer11.py:11 in call]",
    ):
        assert line in page.split("\n")


def test_json_has_the_findings_of_status_and_whole_stacks(nvres):
    hung_run()
    found, status = nvres("explain", "--json").json, nvres("status", "--json").json
    assert (found["schema"], found["live"]) == (1, False) and "notes" in found
    assert found["findings"] == [status["findings"][0] | {"hosts": ["n1"], "holds": True}]
    assert found["stacks"][0]["text"] == WAITING


def test_status_has_the_reason_the_line_and_the_collectives(nvres):
    hung_run()
    lines = [line.strip() for line in nvres("status").out.split("\n")]
    assert {"Reason: mismatch", "Line: /home/train.py:31 (main)"} <= set(lines)
    assert "ranks 0-1, 3: all_reduce of [68] at train.py:42 (train)" in lines


def test_the_page_of_a_death_has_the_host_and_the_traceback(nvres):
    death = Finding(kind="death", reason="exception", ranks=(3,), summary="it raised", advice="")
    last = snapshot(9, findings=(death,))
    ranks = tuple(replace(view, rank=None, state="lost") for view in last.ranks)
    outcome = Outcome(False, "it raised", TRACEBACK)
    record(state(ended=True, outcome=outcome), [replace(last, ranks=ranks)])
    page = nvres("explain").out
    assert "rank 3 on n1" in page and TRACEBACK in page and page.count("it raised") == 1


def test_a_healthy_run_gets_a_short_page(nvres):
    record(state(ended=True), [snapshot(at, step=at, scored=4) for at in (1, 100)])
    page = nvres("explain").out
    assert "The job was healthy" in page and page.count("\n") <= 5
    assert nvres("explain", "--json").json["findings"] == []


def test_a_run_without_scores_is_not_called_healthy(nvres):
    record(state(ended=True), [snapshot(100)])
    assert "no rank has a score" in nvres("explain").out


def test_a_hang_that_a_restart_ended_is_still_explained_once(nvres):
    restart = Restart(
        generation=1, time=START + 6, cause="hang", state="done", seconds=1, finding=IN_FLIGHT
    )
    snapshots = [snapshot(5, state="hung", findings=(IN_FLIGHT,)), snapshot(100, generation=1)]
    record(state(ended=True, generation=1, restarts=[restart]), snapshots)
    page = nvres("explain").out
    assert "## Hang: in_flight (earlier in the run)" in page and "healthy" not in page
    assert "no rank is singled out" in page
    assert IN_FLIGHT.summary in page.partition("## Restarts")[2]
    (finding,) = nvres("explain", "--json").json["findings"]
    assert (finding["reason"], finding["holds"]) == ("in_flight", False)
    assert IN_FLIGHT.summary in nvres("status").out


def test_a_job_comes_before_a_folder_of_its_name(nvres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").mkdir()
    assert nvres("explain", "llama").failed_with(2, "holds no flight-recorder dump")
    hung_run()
    assert nvres("explain", "llama").out.startswith("# llama")
    assert nvres("explain", "./llama").failed_with(2, "holds no flight-recorder dump")


def markup_of(words, stack):
    """The kinds of element in the page of a job that says `words` wherever it can."""
    place = Location(words, 1, words)
    collective = CollectiveView(ranks=(1,), name=words, group=words, location=place)
    finding = ExplainedFinding(
        **dict.fromkeys(("kind", "reason", "section", "summary", "advice"), words),
        ranks=(1,),
        hosts=(words,),
        location=place,
        collectives=(collective,),
        evidence=(words, stack),
    )
    restart = Restart(generation=1, time=START, cause="hang", detail=words, traceback=stack)
    restarts = (replace(restart, hosts=(words,)),)
    last = snapshot(5, run=words, job=words, restarts=restarts, notes=(words,))
    tokens = MARKDOWN.parse("\n".join(run_page(last, True, [finding], f"b{stack}")))
    inner = [child for token in tokens for child in token.children or ()]
    return [each.type for each in (*tokens, *inner) if each.type not in ("text", "code_inline")]


@given(st.lists(st.sampled_from(MARKS), min_size=1, max_size=8).map("".join).filter(str.split))
def test_a_jobs_text_is_never_markup(text):
    words = " ".join(text.split())
    assert markup_of(words, f"a\n{text}") == markup_of("a", "a\nb")


@given(st.lists(st.sampled_from(MARKS), max_size=8).map("".join))
def test_a_jobs_text_reads_as_it_was_written(text):
    words = " ".join(f"{text.replace(chr(27), '')}a".split())
    page = run_page(snapshot(5, notes=(words,)), True, [])
    note = [token for token in MARKDOWN.parse("\n".join(page)) if token.type == "inline"][-1]
    assert "".join(child.content for child in note.children) == words


def test_events_fold_a_librarys_frames_except_in_json(nvres):
    record(state(ended=True), events=[event(1, detail=WAITING)])
    shown = nvres("events", "--details").out
    assert "11 library frames" in shown and "loss.backward()" in shown and "layer3" not in shown
    assert nvres("events", "--json").json["detail"] == WAITING


def test_folding_keeps_the_users_frames_and_the_exception():
    assert fold_stack(TRACEBACK) == TRACEBACK.rstrip()
    installed = WAITING.replace("/home/", "/env/site-packages/trainer/")
    assert fold_stack(installed).split("\n") == [
        "  [11 library frames, then torch/layer11.py:11 in call]",
        '  File "/env/site-packages/trainer/train.py", line 42, in train',
        "    loss.backward()",
    ]


def test_a_crashs_stack_is_folded_to_its_first_frame():
    crash = '  File "/env/torch/inner.py", line 1 in a\n  File "/env/torch/outer.py", line 2 in b'
    assert "inner.py" in fold_stack(crash) and "outer.py" not in fold_stack(crash)


def test_hosts_that_the_preflight_left_out_or_doubted_are_on_the_page(nvres):
    events = [
        event(
            1, text="n7: eht0", detail="Name one.", hosts=("n7",), verdict="left_out_by_preflight"
        ),
        event(2, text="a wrong sum", hosts=("n0", "n1"), verdict="doubted_by_preflight"),
    ]
    record(state(ended=True, outcome=Outcome(True)), [snapshot(99, scored=4)], events)
    page = nvres("explain").out
    assert {"n7: eht0", "Name one.", "- **Hosts:** n7", "a wrong sum"} <= set(page.split("\n"))
    assert "healthy" not in page and "n7: eht0" in nvres("report").out


def test_after_an_eviction_its_result_takes_the_place_of_the_advice(nvres):
    slow = Finding(kind="slow_rank", id="s", ranks=(3,), cost=0.5, summary="slow", advice="Evict!")
    events = [
        event(1, 20, "evicting n1", kind="member", hosts=("n1",), ranks=(3,), verdict="evicted"),
        event(2, 40, "the eviction has won back 53%", kind="member", hosts=("n1",)),
    ]
    snapshots = [snapshot(10, findings=(slow,)), snapshot(99)]
    record(state(ended=True, outcome=Outcome(True)), snapshots, events)
    page = nvres("explain").out
    assert "n1 was evicted. Result: the eviction has won back 53%." in page
    assert "Evict!" not in page + nvres("report").out
