"""What `watch()` counts as waiting, and takes for peers, under tensor and pipeline parallelism."""

from tests.sdk.rank.timing.test_watch import DELAY, assert_blamed, run


def test_functional_collectives_wait_in_both_passes_and_in_compiled_graphs(start_job):
    script = """
        from torch.distributed import _functional_collectives as functional
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel

        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}

        def trained(name, where):
            global slow
            torch.manual_seed(0)
            layers = nn.Linear(4, 4), nn.Linear(4, 4), Pause(), nn.Linear(4, 4), nn.Linear(4, 1)
            model = parallel.parallelize_module(nn.Sequential(*layers), mesh, plan)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            slow = {where} if dist.get_rank() == 1 else set()
            train(model, optimizer, 3)
            if name:
                say(**{name: medians()})
            return model[0].weight.tolist()

        unwatched = trained(None, None)
        nvres.watch()
        assert trained("forward", "forward") == trained("backward", "backward") == unwatched

        @torch.compile(backend="aot_eager", fullgraph=True)
        def reduce(x):
            return functional.all_reduce(x, "sum", mesh) + 1

        for _ in range(3):
            slow = {"forward"} if dist.get_rank() == 1 else set()
            with nvres.section("own"):
                delay("forward")
                assert reduce(torch.ones(1)) == 3
            nvres.step()
        say(compiled=medians(skip=1))
    """
    job = run(start_job, script, ranks=2)
    assert_blamed(job, "forward", "forward")
    assert_blamed(job, "backward", "backward")
    assert_blamed(job, "compiled", "own")
    assert "nvres:" not in job.output


def test_sends_receives_and_asynchronous_work_wait(start_job):
    script = """
        dist.init_process_group("gloo")
        nvres.watch()
        rank, x = dist.get_rank(), torch.ones(1)
        slow = {"work"} if rank == 1 else set()

        def exchange():
            both = dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, x + 1, 1 - rank)
            for work in dist.batch_isend_irecv(list(both)):
                work.wait()

        cases = {
            "blocking": lambda: dist.send(x, 0) if rank else dist.recv(x, 1),
            "immediate": lambda: (dist.isend(x, 0) if rank else dist.irecv(x, 1)).wait(),
            "batch": exchange,
            "collective": lambda: dist.all_reduce(x, async_op=True).wait(),
        }
        for name, case in cases.items():
            for _ in range(3):
                with nvres.section("work"):
                    delay("work")
                    case()
                nvres.step()
            say(**{name: medians()})
    """
    job = run(start_job, script, ranks=2)
    assert_blamed(job, "collective", "work")
    for case in ("blocking", "immediate", "batch"):
        healthy = job.said(case)[0][case]
        assert healthy["work"] < DELAY / 2 < healthy["transfers"], case


def test_the_stages_that_a_rank_runs_name_its_peers_without_any_mesh(start_job):
    script = """
        nvres.watch()
        from torch.distributed import pipelining

        dist.init_process_group("gloo")
        rank, cpu, loss = dist.get_rank(), torch.device("cpu"), nn.functional.mse_loss

        def step(name, schedule):
            batch = torch.ones(4, 4)
            schedule.step(*[batch] * (rank == 0), target=batch if rank else None)
            say(**{name: (recorder.pipeline_stage, recorder.stage_layers)})

        def stage(index, count, model):
            return pipelining.PipelineStage(model, index, count, cpu)

        step("alike", pipelining.Schedule1F1B(stage(rank, 2, nn.Linear(4, 4)), 2, loss))
        step("unlike", pipelining.ScheduleGPipe(stage(rank, 2, nn.Linear(4, 4, rank > 0)), 2, loss))
        get_runtime().progress.begin_generation(1)
        stages = [stage(index, 4, nn.Linear(4, 4)) for index in (rank, rank + 2)]
        step("interleaved", pipelining.ScheduleInterleaved1F1B(stages, 2, loss))
    """
    job = run(start_job, script, ranks=2)
    alike, unlike, interleaved = (
        dict(said[case] for said in job.said(case)) for case in ("alike", "unlike", "interleaved")
    )
    assert list(alike) == list(unlike) == ["stage 0", "stage 1"]
    assert list(interleaved) == ["stage 0+2", "stage 1+3"]
    assert (len(set(alike.values())), len(set(unlike.values()))) == (1, 2)
    assert "nvres:" not in job.output
