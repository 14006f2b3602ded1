"""Sections on a real GPU's clock."""

import textwrap

import pytest

pytestmark = pytest.mark.usefixtures("one_gpu")

PRELUDE = """
import os, statistics, time
import torch, torch.distributed as dist
import nvres
from nvres.timing.process import RECORDER
from tests.support.jobs import say
from tests.support.timings import keep_timings, medians, steps_of

def kernel(units=1):
    torch.cuda._sleep(int(units * 20_000_000))

def seconds_of_kernel():
    held.add_(1)
    kernel(10)
    torch.cuda.synchronize()
    began = time.perf_counter()
    kernel(10)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / 10

def finish():
    torch.cuda.synchronize()
    RECORDER.ledger.gpu.read()

held = torch.zeros((), device="cuda")
"""


def run(start_job, script, ranks=1):
    job = start_job(PRELUDE + textwrap.dedent(script), ranks=ranks)
    assert job.wait() == [0] * ranks
    assert "GPU timing is off" not in job.output
    return job


def test_event_times_match_a_known_kernel_and_nothing_synchronises(start_job):
    script = """
        keep_timings()
        unit = seconds_of_kernel()
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(10):
            with nvres.section("outer"):
                kernel(1)
                with nvres.section("inner"):
                    kernel(3)
            nvres.step(loss=held * 5)
        ahead = not torch.cuda.current_stream().query()
        torch.cuda.set_sync_debug_mode("default")
        finish()
        batch = RECORDER.drain()
        gpu, cpu = steps_of(batch, "gpu_seconds")[-1], steps_of(batch)[-1]
        say(unit=unit, gpu=gpu, cpu=cpu, ahead=ahead, loss=batch.steps[-1].loss)
    """
    (said,) = run(start_job, script).said("unit")
    assert said["gpu"] == pytest.approx({"outer": said["unit"], "inner": 3 * said["unit"]}, rel=0.1)
    assert said["cpu"]["inner"] < said["unit"] / 2
    assert (said["ahead"], said["loss"]) == (True, 5)


def test_a_section_costs_little_more_than_its_two_events(start_job):
    script = """
        keep_timings()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def by_hand():
            start.record()
            end.record()

        def ours():
            with nvres.section("empty"):
                pass

        def cost(function):
            began = time.perf_counter()
            for _ in range(200):
                function()
            seconds = (time.perf_counter() - began) / 200
            nvres.step()
            torch.cuda.synchronize()
            return seconds

        rounds = [(cost(by_hand), cost(ours)) for _ in range(30)][1:]
        events, sections = zip(*rounds)
        say(events=statistics.median(events), section=statistics.median(sections))
        say(worst=max(sections), timed="empty" in medians(2, "gpu_seconds"))
    """
    job = run(start_job, script)
    (cost,), (rest,) = job.said("section"), job.said("worst")
    print(cost, rest)
    assert rest["timed"]
    assert cost["section"] < 5 * cost["events"]


def test_sections_and_watch_do_not_break_graph_capture(start_job):
    script = """
        nvres.watch()
        model, x = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                model(x).sum().backward()
                nvres.step()
        torch.cuda.current_stream().wait_stream(side)
        model.zero_grad()
        with nvres.section("around"), torch.cuda.graph(graph), nvres.section("inside"):
            loss = model(x).sum()
            loss.backward()
            kernel()
            nvres.step(loss=loss)
            time.sleep(2.5)  # The link's thread sends pulses meanwhile.
        nvres.shutdown()
        keep_timings()
        unit = seconds_of_kernel()
        for _ in range(6):
            with nvres.section("replay"):
                graph.replay()
            nvres.step()
        finish()
        assert torch.allclose(loss, model(x).sum())
        say(unit=unit, replay=medians(1, "gpu_seconds")["replay"])
    """
    (said,) = run(start_job, script).said("replay")
    assert said["replay"] == pytest.approx(said["unit"], rel=0.25)


def test_of_gloo_ranks_that_share_the_gpu_the_one_with_extra_work_stands_out(start_job):
    script = """
        keep_timings()
        nvres.watch()
        dist.init_process_group("gloo")

        class Extra(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                kernel(10 * (dist.get_rank() == 1))
                return gradient

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(12):
            Extra.apply(model(torch.ones(8, 64, device="cuda"))).sum().backward()
            optimizer.step()
        finish()
        say(gpu=medians(3, "gpu_seconds"))
        del model
        dist.destroy_process_group()
    """
    healthy, culprit = (said["gpu"] for said in run(start_job, script, ranks=2).said("gpu"))
    assert culprit["backward"] > 3 * healthy["backward"]
    assert healthy["collectives"] > culprit["backward"] / 2


def test_no_context_is_made_on_another_ranks_device(start_job, two_gpus):
    script = """
        import torch, nvres
        from nvres.timing.process import RECORDER
        from tests.support.timings import keep_timings, medians

        keep_timings()
        with nvres.section("cpu"):
            nvres.step()
        assert not torch.cuda.is_initialized()
        x = torch.ones(64, device="cuda:1")
        for _ in range(6):
            with nvres.section("work"):
                x.add_(1)
            nvres.step(loss=x[0])
        torch.cuda.synchronize(1)
        RECORDER.ledger.gpu.read()
        assert "work" in medians(3, "gpu_seconds")
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    assert start_job(script, ranks=1).wait() == [0]
