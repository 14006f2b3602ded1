"""Merging and comparing traces that are laid out as torch's profiler writes them on a GPU."""

import gzip
import json
import zlib
from pathlib import Path

import msgspec
import pytest
from pytest import approx

from nvres.wire.errors import NvresError
from nvres.wire.profiles import TraceNotes
from nvres.wire.views import RankView
from nvres_tui.dashboard.profile import unused_path
from nvres_tui.profiling import traces
from nvres_tui.profiling.losses import break_down, losses
from nvres_tui.profiling.summary import choose
from tests.support.cli import nvres
from tests.support.profiles import assert_perfetto_reads_all, events_by_process

NOW = 1_800_000_000 * 10**9
MS = 10**6


def recorded(slices, sections=(), ahead=0, base=NOW - 10**15):
    """One step of 100 ms. A slice is a category, a name, a start and a length in milliseconds."""
    zero = (NOW + ahead - base) / 1000
    events = [{"ph": "X", "name": "PyTorch Profiler (0)", "pid": "Spans", "ts": zero, "dur": 1e5}]
    for cat, name, start, length in slices:
        place = {"pid": 0, "tid": 7} if cat == "kernel" else {"pid": 1, "tid": 1}
        place["ts"] = zero + 1000 * start
        events.append({"ph": "X", "cat": cat, "name": name, "dur": 1000 * length, **place})
        if name in ("cudaLaunchKernel", "gemm"):
            end = {"ph": "f", "bp": "e"} if cat == "kernel" else {"ph": "s"}
            events.append({"cat": "ac2g", "name": "ac2g", "id": 1, **end, **place})
    changes = tuple((NOW + ahead + at * MS, section) for at, section in sections)
    notes = TraceNotes(9, 9, (NOW + ahead, NOW + ahead + 100 * MS), changes)
    text = json.dumps({"baseTimeNanoseconds": base, "traceEvents": events}).encode()
    return traces.read_trace(0, zlib.compress(text + b"\0" + msgspec.json.encode(notes)))


def on_gpu(gemm, **clock):
    slices = [
        ("cpu_op", "aten::mm", 1, 3),
        ("cuda_runtime", "cudaLaunchKernel", 2, 1),
        ("cpu_op", "aten::item", 5, 95),
        ("cuda_runtime", "cudaStreamSynchronize", 6, 93),
        ("kernel", "gemm", 4, gemm),
        ("kernel", "ncclDevKernel_AllReduce", 4 + gemm, 95 - gemm),
    ]
    return recorded(slices, [(0, ("forward", "work")), (5, None)], **clock)


def lost(own, peer):
    return {each.name: round(each.lost_seconds * 1000, 3) for each in losses(own, peer)}


@pytest.fixture
def merged(tmp_path):
    """Both ranks have pid 1 and flow 1. One's clock is an hour ahead, and has another base."""
    hour = 3600 * 10**9
    with traces.merging(path := tmp_path / "trace.json", NOW) as merger:
        merger.add(on_gpu(80), "rank 3 on a", 0)
        merger.add(on_gpu(50, ahead=hour, base=NOW), "rank 5 on b", hour)
        crossing = recorded([("cpu_op", "one", 0, 10), ("cpu_op", "other", 5, 10)])
        merger.add(crossing, "rank 6 on \x1b[2J", 0)
    return path


def test_ranks_share_a_clock_and_no_id(merged):
    processes = events_by_process(merged)
    names = [f"rank {rank}{part}" for rank in ("3 on a", "5 on b") for part in ("", ", GPU 0")]
    assert list(processes)[:4] == names and "\x1b" not in list(processes)[4]
    events = [event for own in processes.values() for event in own]
    assert [e["ts"] for e in events if e["name"] == "gemm"] == [5000, 5000]
    assert {e["ts"] for e in events if e["name"] in ("step 10", "forward")} == {1000}
    flows = [e["id"] for e in events if e["name"] == "ac2g"]
    assert flows[0] == flows[1] != flows[2] == flows[3]
    assert len({e["tid"] for e in events}) == len({(e["pid"], e["tid"]) for e in events})
    assert len({e["tid"] for e in events if e["name"] in ("one", "other")}) == 2


def test_perfetto_reads_it(merged):
    assert_perfetto_reads_all(merged)


def test_clocks_that_may_be_equal_are_left_alone():
    shifts = traces.clock_shifts([(1.0, 1.002), (1.001, 1.005), (6.0, 6.002), (6.001, 6.01)])
    assert [shift for shift, _ in shifts] == approx([0, 0, 5, 5])
    assert [error for _, error in shifts] == approx([0, 0.005, 0.002, 0.01])


def test_the_loss_is_in_the_kernel_and_not_in_any_wait():
    slow, peer = break_down(on_gpu(80)), break_down(on_gpu(50))
    assert lost(slow.kernels, peer.kernels) == {"gemm": 30}
    assert lost(peer.kernels, slow.kernels) == lost(slow.operators, peer.operators) == {}
    assert (slow.waiting_seconds, peer.waiting_seconds) == approx((0.015, 0.045))
    assert slow.operators.seconds["aten::mm"] == approx(0.002)
    assert "cudaStreamSynchronize" not in slow.operators.seconds


@pytest.mark.parametrize("is_watched", [True, False])
def test_own_time_and_time_outside_operators_are_named(is_watched):
    def step(mm, python):
        ready = 2 + mm + python
        slices = [("cpu_op", "aten::linear", 0, 2 + mm), ("cpu_op", "aten::mm", 1, mm)]
        slices += [("cpu_op", "c10d::allreduce_", ready, 1), ("cpu_op", "aten::add_", 99, 1)]
        sections = [(0, ("forward", "work")), (ready, ("collectives", "wait")), (99, None)]
        return break_down(recorded(slices, sections if is_watched else ()))

    slow, peer = step(30, 45), step(10, 5)
    outside = f"(outside any operator{', in forward' * is_watched})"
    assert list(lost(slow.operators, peer.operators).items()) == [(outside, 40), ("aten::mm", 20)]
    assert (slow.waiting_seconds, peer.waiting_seconds) == approx((0.022, 0.082))
    assert slow.knows_waits == is_watched


def test_the_default_is_the_worst_rank_and_a_typical_peer_of_its_stage():
    def view(rank, score, group="last", host="b", **more):
        facts = {"state": "active", "score": score, "group": group, "host": host, **more}
        return RankView(rank=rank, initial_rank=rank or 0, pid=1, **facts)

    views = [view(0, 0.96, "first"), view(1, 0.97, "first"), view(2, 0.95, host="a")]
    views += [view(3, 0.5, host="a", finding="slow_rank"), view(4, 1.0), view(5, 0.9)]
    views += [view(6, 0.98), view(7, 0.1, state="lost"), view(None, None, state="spare")]
    assert [each.rank for each in choose(views, ())] == [3, 6]
    assert [each.rank for each in choose(views, (0, 4, 5))] == [5, 4, 0]
    assert [each.rank for each in choose(views, (1,))] == [1]
    with pytest.raises(NvresError, match="no active rank 8"):
        choose(views, (1, 8))


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    (path := tmp_path / "trace.json.gz").write_text("earlier")
    with pytest.raises(NvresError, match="rank 2 is damaged"), traces.merging(path, NOW):
        traces.read_trace(2, zlib.compress(b'{"traceEvents": [\0{}'))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")
    with traces.merging(path, NOW) as merger:
        merger.add(on_gpu(1), "rank 0 on a", 0)
    assert json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-o", "."], "is not a file"),
        (["-o", "absent/trace.json"], "cannot write absent/trace.json: No such file"),
        (["-o", "x" * 300], "File name too long"),
        (["-o", "x", "--ranks", "1,,2"], "not a list of ranks"),
        (["-o", "x", "--ranks", "-1"], "not a list of ranks"),
        (["-o", "x", "--ranks", ",".join(map(str, range(17)))], "at most 16 ranks"),
        (["-o", "x", "--steps", "51"], "1<=x<=50"),
        ([], "Missing option"),
    ],
)
def test_bad_input_is_refused_before_a_job_is_looked_for(flags, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, err = nvres("profile", *flags)
    assert code == 2 and complaint in err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_only_an_earlier_trace_may_be_replaced(name, tmp_path):
    with traces.merging(path := tmp_path / name, NOW) as merger:
        merger.add(on_gpu(1), "rank 0 on a", 0)
    assert traces.writable(path) == path
    foreign = b'{"displayTimeUnit":"ms","baseTimeNanoseconds":1,"traceEvents":[]}'
    for content in (b"import torch", foreign, gzip.compress(foreign)):
        path.write_bytes(content)
        code, _, err = nvres("profile", "-o", str(path))
        assert code == 2 and "not a trace from nvres; choose another file" in err
        assert path.read_bytes() == content
    path.write_bytes(b"")  # As mktemp leaves it.
    assert traces.writable(path) == path


def test_the_dashboard_takes_a_name_that_is_free(tmp_path):
    for name in ("profile.json", "profile-2.json"):
        assert unused_path(str(tmp_path / "profile")) == tmp_path / name
        (tmp_path / name).touch()
