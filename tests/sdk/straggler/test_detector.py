import math


def test_reports_through_a_real_collector_under_elastic_launch(start_job):
    script = """
        import os, time
        import torch.distributed as dist
        from torch.distributed.launcher import LaunchConfig, elastic_launch
        from nvres.straggler import CallableId, Detector, Statistic
        from tests.support.jobs import say

        class Model:
            def run(self, seconds):
                time.sleep(seconds)

        def train():
            Detector.initialize(node_name=f"node{os.environ['RANK']}")
            dist.init_process_group("gloo")
            rank, model = dist.get_rank(), Model()
            Detector.wrap_callables([CallableId(model, "run")])
            for _ in range(5):
                model.run(0.3 if rank == 1 else 0.02)
            dist.barrier()
            collectives = dist.group.WORLD._get_sequence_number_for_group()
            if report := Detector.generate_report():
                (slow,) = report.identify_stragglers()["straggler_sections_relative"]["Model.run"]
                runs = report.local_section_summaries["Model.run"][Statistic.NUM]
                gpu = report.gpu_relative_perf_scores
                say(gathered=[rank, slow.rank, slow.node, runs], gpu=gpu)

            Detector.initialize(gather_on_rank0=False, report_time_interval=0.2)
            assert dist.group.WORLD._get_sequence_number_for_group() == collectives
            reported = []
            for step in range(1000):
                model.run(0.1 if rank == 1 else 0.01)
                dist.barrier()
                report = Detector.generate_report_if_interval_elapsed()
                assert Detector.is_interval_elapsed() == (report is not None)
                reported += [step] if report else []
                if len(reported) == 3:
                    break
            say(own=report.section_relative_perf_scores["Model.run"], reported=reported)
            dist.barrier()
            Detector.shutdown()
            assert not vars(model) and not Detector.initialized

        for name in ("RANK", "WORLD_SIZE"):
            del os.environ[name]
        config = LaunchConfig(
            1, 1, 2, run_id="test", rdzv_backend="c10d", rdzv_endpoint="localhost:0",
            max_restarts=0, start_method="fork",
        )
        elastic_launch(config, train)()
    """
    job = start_job(script, ranks=1)
    assert job.wait() == [0]
    (gathered,) = job.said("gathered")
    assert gathered["gathered"] == [0, 1, "node1", 5]
    assert [math.isnan(score) for score in gathered["gpu"].values()] == [True, True]
    first, second = sorted(job.said("own"), key=lambda said: list(said["own"]))
    assert first["own"] == {"0": 1}
    assert second["own"]["1"] < 0.75
    assert first["reported"] == second["reported"]


def test_rank_0_gets_a_report_at_the_first_step_and_with_no_collector(start_job):
    script = """
        import contextlib, math, pickle
        import pytest, torch
        from nvres.straggler import CallableId, Detector, Statistic

        @Detector.detection_section("decorated")
        def decorated(x):
            return x + 1

        with pytest.raises(RuntimeError, match="Detector.initialize"):
            with Detector.detection_section("early"):
                pass
        for bad in ({"scores_to_compute": ["best"]}, {"profiling_interval": 0}):
            with pytest.raises(ValueError, match=next(iter(bad))):
                Detector.initialize(**bad)

        Detector.initialize(profiling_interval=2)
        assert Detector.generate_report().section_relative_perf_scores == {}
        for n in range(6):
            with contextlib.suppress(KeyError), Detector.detection_section():
                if n == 2:
                    raise KeyError
        report = pickle.loads(pickle.dumps(Detector.generate_report()))
        ((name, summary),) = report.local_section_summaries.items()
        assert (name, summary[Statistic.NUM]) == (f"{__file__}:20", 2)
        scores = report.section_relative_perf_scores[name]
        assert scores[0] == 1 and math.isnan(scores[1])

        Detector.initialize()
        positive = CallableId(math, "isclose", lambda call: call.arguments["a"] > 0)
        Detector.wrap_callables([positive])
        assert [math.isclose(a, 1) for a in (1, -1, 2)] == [True, False, False]
        summaries = Detector.generate_report().local_section_summaries
        assert summaries["math.isclose"][Statistic.NUM] == 2
        Detector.restore_original_callables()

        @torch.compile(backend="eager", fullgraph=True)
        def compiled(x):
            with Detector.detection_section("compiled"):
                return decorated(x)

        assert compiled(torch.ones(1)) == decorated(torch.ones(1))
        summaries = Detector.generate_report().local_section_summaries
        assert (summaries["decorated"][Statistic.NUM], "compiled" in summaries) == (1, False)
    """
    job = start_job(script, ranks=1, env={"WORLD_SIZE": "2", "NVRES_DISABLE": "1"})
    assert job.wait() == [0]
