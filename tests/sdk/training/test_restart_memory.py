"""A restart needs no more memory than training does, with real processes."""

import pytest

from tests.sdk.training.helpers import PRELUDE, starts

NO_SNAPSHOTS = {"NVRES_SNAPSHOT_EVERY": "0"}
SCRIPT = """
import ctypes
from torch.distributed.fsdp import fully_shard
from nvres.training.state.fingerprint import digest_of
from tests.support.jobs import take_peak

layout, faults = sys.argv[1], sys.argv[2:]
ctypes.CDLL(None).mallopt(-3, 1 << 16)  # With this M_MMAP_THRESHOLD, only live tensors count.

def make():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    for module in (*model, model) if layout == "sharded" else ():
        fully_shard(module)
    return model, torch.optim.Adam(model.parameters())

def train(call: CallWrapper):
    def reach(place):
        Path(place).touch()
        if faults[call.iteration:][:1] == [place]:
            say(peak=take_peak() - at_first)
            if dist.get_rank() == 1:
                until(Path(place.replace("backward 3", "start 4")).exists)
                raise ValueError(place)

    dist.init_process_group("gloo")
    model, optimizer = outside or make()
    model = model if layout == "sharded" else DistributedDataParallel(model)
    reach("building")
    resume = start(nvres.Resume(None, model=model, optimizer=optimizer))
    for epoch in resume.epochs(1):
        for step, batch in resume.batches(range(5)):
            reach(f"start {step}")
            optimizer.zero_grad()  # Here, it leaves gradients to be restored too.
            model(torch.full((1, 1024), batch + dist.get_rank() / 2)).sum().backward()
            reach(f"backward {step}")
            optimizer.step()
    say(peak=take_peak() - at_first, weights=[digest_of(each) for each in model.parameters()])
    dist.barrier()

take_peak()
at_first = take_peak()
outside = make() if layout == "outside" else None
Wrapper()(train)()
"""


@pytest.mark.parametrize(
    "layout", ["inside", "sharded", pytest.param("outside", marks=pytest.mark.long)]
)
def test_restarts_are_exact_within_the_memory_of_an_undisturbed_run(start_job, layout):
    # After "backward", rank 0 is a step ahead, and gives up its state for rank 1's.
    faults = ["start 2", "building", "start 3" if layout == "sharded" else "backward 3"]
    calm = start_job(PRELUDE + SCRIPT, 2, [layout], NO_SNAPSHOTS)
    assert calm.wait() == [0, 0]
    job = start_job(PRELUDE + SCRIPT, 2, [layout, *faults], NO_SNAPSHOTS)
    assert job.wait() == [0, 0]
    assert starts(job)[1:] == [(2, "memory"), (3, "memory" if layout == "sharded" else "peer")]
    ours, theirs = ([said["weights"] for said in each.said("weights")] for each in (job, calm))
    assert ours == theirs
    peak, usual = (max(said["peak"] for said in each.said("peak")) for each in (job, calm))
    assert peak < 1.25 * usual


def test_what_a_finalize_hook_or_the_code_before_the_loop_writes_is_taken_back(start_job):
    script = """
objects = small_training()

def spoil(*_):
    for tensor in objects["model"].parameters():
        tensor.data.zero_()
    for state in objects["optimizer"].state.values():
        state["exp_avg"].data.add_(1)

@Wrapper(finalize=spoil)
def train(call: CallWrapper):
    call.iteration and spoil()
    resume = nvres.Resume(None, undo=False, **objects)
    say(source=resume.restore())
    for step in resume.steps(4):
        if step == 2 and not call.iteration:
            raise ValueError("once")
        take_step(**objects)

train()
expected = small_training()
for _ in range(4):
    take_step(**expected)
assert_same(objects["model"].state_dict(), expected["model"].state_dict())
"""
    job = start_job(PRELUDE + script, 1, env=NO_SNAPSHOTS)
    assert job.wait() == [0]
    assert [said["source"] for said in job.said("source")] == ["fresh", "memory"]


def test_the_gaps_by_which_a_run_has_grown_the_heap_are_given_back(start_job):
    script = """
import psutil
survivors = []

@Wrapper()
def train(call: CallWrapper):
    tensors = [torch.ones(1 << 14) for _ in range(1 << 13 if call.iteration == 1 else 0)]
    survivors.extend(tensors[::64])
    say(resident=psutil.Process().memory_info().rss)
    assert call.iteration == 2

train()
"""
    job = start_job(PRELUDE + script, 1)
    assert job.wait() == [0]
    _, before, after = (said["resident"] for said in job.said("resident"))
    assert before - after > 400 << 20
