"""Sections and steps on the device's clock."""

import textwrap

import pytest

PRELUDE = """
import contextlib, os, statistics, time
import torch, torch.distributed as dist
import nvres
from nvres.rank.runtime import get_runtime
from tests.gpu import ON_STAND_IN
from tests.gpu.device import NAME, Graph, gpu, work_for
from tests.support.jobs import say
from tests.support.timings import keep_timings, medians, steps_of

def kernel(units=1):
    work_for(units * (0.05 if ON_STAND_IN else 0.01))

def seconds_of_kernel():
    held.add_(1)
    kernel(10)
    gpu.synchronize()
    began = time.perf_counter()
    kernel(10)
    gpu.synchronize()
    return (time.perf_counter() - began) / 10

def finish():
    gpu.synchronize()
    get_runtime().recorder.stack.gpu.read()

def on_synchronising(mode):
    if not ON_STAND_IN:
        gpu.set_sync_debug_mode(mode)

device = torch.device(NAME, 0)
held = torch.zeros((), device=device)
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
        on_synchronising("error")
        for _ in range(10):
            with nvres.section("outer"):
                kernel(1)
                with nvres.section("inner"):
                    kernel(3)
            kernel(2)
            nvres.step(loss=held * 5)
        ahead = not gpu.current_stream().query()
        on_synchronising("default")
        finish()
        batch = get_runtime().recorder.drain()
        timed, cpu = steps_of(batch, "gpu_seconds")[1:], steps_of(batch)[-1]
        usual = {name: statistics.median(step[name] for step in timed) for name in cpu}
        whole = statistics.median(step.gpu_wall for step in batch.steps[1:])
        say(unit=unit, gpu=usual, cpu=cpu, whole=whole, ahead=ahead, loss=batch.steps[-1].loss)
    """
    (said,) = run(start_job, script).said("unit")
    assert said["gpu"] == pytest.approx({"outer": said["unit"], "inner": 3 * said["unit"]}, rel=0.1)
    assert said["whole"] == pytest.approx(6 * said["unit"], rel=0.1)
    assert said["cpu"]["inner"] < said["unit"] / 2
    assert (said["ahead"], said["loss"]) == (True, 5)


def test_a_section_costs_little_more_than_its_two_events(start_job, one_gpu):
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
        model, x = torch.nn.Linear(64, 64).to(device), torch.ones(8, 64, device=device)
        graph = Graph()
        gpu.synchronize()
        # CUDA wants the warm-up on a side stream.
        with contextlib.nullcontext() if ON_STAND_IN else gpu.stream(gpu.Stream()):
            for _ in range(3):
                model(x).sum().backward()
                nvres.step()
        gpu.synchronize()
        model.zero_grad()
        with nvres.section("around"), gpu.graph(graph), nvres.section("inside"):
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
        assert torch.allclose(loss.cpu(), model(x).sum().cpu())
        say(unit=unit, replay=medians(1, "gpu_seconds")["replay"])
    """
    (said,) = run(start_job, script).said("replay")
    assert said["replay"] == pytest.approx(said["unit"], rel=0.25)


def test_of_gloo_ranks_that_share_the_gpu_the_one_with_extra_work_stands_out(start_job, one_gpu):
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
        from nvres.rank.runtime import get_runtime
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
        get_runtime().recorder.stack.gpu.read()
        assert "work" in medians(3, "gpu_seconds")
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    assert start_job(script, ranks=1).wait() == [0]
