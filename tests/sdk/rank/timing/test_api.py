import copy
import pickle
import subprocess
import sys

import psutil
import pytest

import nvres
from nvres.wire.operator import GetSnapshot, SnapshotAnswer
from nvres_tui.client import Client
from nvres_tui.live_jobs import pick_job


def test_instrumenting_loads_no_torch():
    script = """if True:
        import sys, nvres
        with nvres.section("a"):
            nvres.step(loss=1.0)
        nvres.watch()
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], env={"NVRES_DISABLE": "1"}, check=True)


def test_an_object_is_refused_as_a_peer_group_since_no_two_ranks_would_share_its_name():
    with pytest.raises(TypeError, match="get_process_group_ranks"):
        nvres.init(group=object())


def test_a_section_that_is_copied_or_pickled_with_a_model_is_the_same_section():
    section = nvres.section("held by a model", "input")
    assert copy.deepcopy(section) is pickle.loads(pickle.dumps(section)) is section
    twin = pickle.loads(pickle.dumps(nvres.straggler.Detector.detection_section("held", False)))
    assert (twin.name, twin.on_gpu) == ("held", False)


def test_bad_arguments_cost_a_warning_and_a_stopped_link_stays_stopped(start_job):
    script = """
        import numpy, torch, nvres
        from nvres.rank.runtime import get_runtime

        recorder = get_runtime().recorder
        get_runtime().introduce = lambda: None
        assert get_runtime().link is None
        loss = torch.tensor([2.0], requires_grad=True)
        nvres.step(work=torch.tensor(8), number=numpy.int64(3), loss=loss)
        assert get_runtime().link is not None
        for _ in range(2):
            nvres.step(work="many", number=-1, loss=torch.ones(2))
        nvres.step(work=torch.ones((), device="meta"), loss=torch.ones((), device="meta"))
        steps = [(step.work, step.number, step.loss) for step in recorder.drain().steps]
        assert steps == [(8, 3, 2)] + [(None, None, None)] * 3

        nvres.shutdown()
        nvres.shutdown()
        with nvres.section("late"):
            nvres.step()
        assert get_runtime().link is None
        nvres.init()
        nvres.step()
        assert get_runtime().link is not None
        assert [step.index for step in recorder.drain().steps] == [0]
    """
    job = start_job(script, ranks=1)
    assert job.wait() == [0]
    assert [job.output.count(f"step({name}=") for name in ("work", "number", "loss")] == [1, 1, 1]


def test_data_loader_workers_neither_pose_as_the_rank_nor_hide_its_death(start_job):
    script = """
        import time
        import torch, nvres
        from nvres.rank.runtime import get_runtime
        from tests.support.jobs import say

        nvres.watch()

        class Data(torch.utils.data.Dataset):
            def __init__(self):
                self.kept = nvres.section("kept")

            def __len__(self):
                return 3

            def __getitem__(self, index):
                with nvres.section("decode", kind="input"), self.kept:
                    nvres.init()
                    nvres.step()
                    return get_runtime().link is None

        if __name__ == "__main__":
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters())
            for method in ("spawn", "fork"):
                loader = torch.utils.data.DataLoader(
                    Data(), num_workers=1, multiprocessing_context=method, persistent_workers=True
                )
                for silent in loader:
                    assert silent
                    optimizer.step()
            say(worker=loader._iterator._workers[0].pid)
            time.sleep(600)
    """
    job = start_job(script, ranks=1)
    (said,) = job.until(lambda: job.said("worker") or job.ranks[0].code)
    found = pick_job(None)
    client = Client(found.address)

    def ranks():
        return client.ask(GetSnapshot(found.summary.run), SnapshotAnswer).snapshot.ranks

    job.until(lambda: [(rank.pid, rank.step) for rank in ranks()] == [(job.ranks[0].pid, 6)])
    worker = psutil.Process(said["worker"])
    worker.suspend()  # Else it would notice that it is an orphan, and exit.
    job.kill()
    job.until(lambda: [rank.state for rank in ranks()] == ["lost"], seconds=20)
    worker.kill()
