"""What each kind of restart keeps, with real processes."""

import json
import os
import re
import signal

import pytest
import torch

from tests.sdk.training.helpers import PRELUDE, SCRIPTS, ask_for_restart, names


def starts(job, process):
    return [(s["start"], s["source"]) for s in job.said("source") if s["process"] == process]


@pytest.mark.usefixtures("no_snapshots")
def test_undo_takes_back_an_update_and_without_it_the_checkpoint_or_an_error_remains(start_job):
    script = """
def attempt(name, objects, fail_at, **settings):
    @Wrapper(max_repeated_faults=2)
    def train(call: CallWrapper):
        resume = nvres.Resume(name if "every" in settings else None, **settings, **objects)
        say(source=resume.restore(), start=resume.step)
        for step in resume.steps(8):
            take_step(**objects)
            if step in fail_at and first_time(f"{name}{step}"):
                while "every" in settings and not os.path.exists(f"{name}/step-000000004"):
                    time.sleep(0.01)
                raise ValueError("after the update")
    train()
    return objects["model"].state_dict()

expected = attempt("calm", small_training(), [])
assert_same(attempt("undo", small_training(), [0, 3], undo=True), expected)
assert_same(attempt("disk", small_training(), [5], undo=False, every=4), expected)
attempt("lost", small_training(), [5], undo=False)
"""
    job = start_job(PRELUDE + script, ranks=1)
    assert job.wait() == [1]
    fresh = (0, "fresh")
    assert starts(job, 0) == [
        *(fresh, fresh, (0, "memory"), (3, "memory")),
        *(fresh, (4, "checkpoint"), fresh),
    ]
    assert "checkpoint of step 4, and lost 1 step: step 5 had changed model by its" in job.output
    assert "no rank with a whole state" in job.output


def test_a_collective_after_the_update_does_not_hold_up_a_restart_for_good(start_job):
    """Nor are gradients or buffers of the aborted step kept. Only a timeout would end a wait."""
    script = """
objects = small_training()

@Wrapper(soft_timeout=1000, hard_timeout=2000)
def train(fail, call: CallWrapper):
    dist.init_process_group("gloo")
    model = DistributedDataParallel(objects["model"], find_unused_parameters=True)
    resume = nvres.Resume(None, undo=False, **objects)
    say(source=resume.restore(), start=resume.step)
    for step in resume.steps(6):
        model(torch.randn(6, 4)).square().mean().backward()
        if fail and step == 3 and dist.get_rank() == 0 and first_time("fault"):
            while not os.path.exists("once-updated"):
                time.sleep(0.01)
            raise ValueError("before the update")
        objects["optimizer"].step()
        objects["optimizer"].zero_grad()
        fail and step == 3 and first_time("updated")
        dist.barrier()
    dist.destroy_process_group()
    return objects["model"].state_dict()

expected = train(False)
objects = small_training()
weights = train(True)
if os.environ["RANK"] == "0":
    assert_same(weights, expected)
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, 0]
    assert [starts(job, process)[2:] for process in (0, 1)] == [[(3, "memory")], [(3, "peer")]]


def test_a_spare_gets_the_state_and_a_smaller_world_reads_the_rest_of_the_epoch(start_job):
    script = """
from torch.utils.data import DataLoader, DistributedSampler
from nvres.inprocess.rank_assignment import MaxActiveWorldSize, ShiftRanks
policy = nvres.inprocess.Compose(MaxActiveWorldSize(3), ShiftRanks())

@Wrapper(rank_assignment=policy)
def train(call: CallWrapper):
    dist.init_process_group("gloo")
    objects = small_training()
    objects["model"] = DistributedDataParallel(objects["model"])
    resume = nvres.Resume(None, **objects)
    say(source=resume.restore(), start=resume.step)
    loader = DataLoader(range(36), sampler=DistributedSampler(range(36)))
    for epoch in resume.epochs(1):
        for step, batch in resume.batches(loader):
            if step == 2 + 2 * call.iteration and call.iteration < 2:
                dist.barrier()
                os.kill(os.getpid(), 9) if dist.get_rank() == 0 else time.sleep(1000)
            take_step(**objects)
            say(sample=batch.item())
    say(weight=objects["model"].module[0].weight.sum().item())
train()
"""
    job = start_job(PRELUDE + script, ranks=4)
    assert job.wait() == [-9, -9, 0, 0]
    assert starts(job, 3) == [(2, "peer"), (4, "memory")]
    assert sorted(said["sample"] for said in job.said("sample")) == list(range(36))
    assert len({said["weight"] for said in job.said("weight")}) == 1


def test_what_differs_between_ranks_comes_back_to_its_own_rank(start_job, tmp_path):
    script = """
class Counter:
    value = None
    def state_dict(self): return {"value": self.value}
    def load_state_dict(self, state): self.value = state["value"]

dist.init_process_group("gloo")
rank, counter = dist.get_rank(), Counter()
stage = torch.nn.Linear(1 + rank, 1)
sharded = torch.distributed.fsdp.fully_shard(torch.nn.Linear(1, 3))
try:
    nvres.Resume(None, stage=stage).restore()
except nvres.training.NvresError as error:
    say(refused=str(error))
objects = {"stage": stage, "sharded": sharded, "counter": counter}
for step in nvres.Resume(sys.argv[1], per_rank=["stage", "sharded"], **objects).steps(1):
    sharded.bias.data.to_local().fill_(30 + rank)
    counter.value = torch.tensor(10 + rank)
    stage.bias.data.fill_(20 + rank)
say(values=[counter.value.item(), stage.bias.item(), *sharded.bias.to_local().tolist()])
"""
    for _ in range(2):
        job = start_job(PRELUDE + script, ranks=2, args=[tmp_path / "saved"])
        assert job.wait() == [0, 0]
        assert [said["values"] for said in job.said("values")] == [[10, 20, 30, 30], [11, 21, 31]]
        assert "in per_rank" in job.said("refused")[1]["refused"]
    job = start_job(PRELUDE + script, ranks=1, args=[tmp_path / "saved"])
    assert job.wait() == [1]
    assert "holds stage, sharded for each of 2 ranks" in job.output


@pytest.mark.usefixtures("no_snapshots")
def test_sharded_state_loses_no_step_to_a_fault_an_operator_or_sigterm(nvres_run, tmp_path):
    """Then it loads at another world size, and ends as an unsharded run does."""

    def launch(ranks, **settings):
        flags = (f"--nproc-per-node={ranks}", "--max-restarts=1")
        return nvres_run(SCRIPTS / "sharded.py", *flags, args=[json.dumps(settings)])

    def steps_of(generation):
        return [said["step"] for said in run.said("step") if said["generation"] == generation]

    run = launch(2, steps=10**6, raise_at=2)
    run.until(lambda: steps_of(1))
    ask_for_restart("checkpoint")
    run.until(lambda: len(steps_of(2)) >= 2)
    os.kill(run.said("source")[-1]["pid"], signal.SIGKILL)
    run.until(lambda: steps_of(3))
    run.signal(signal.SIGTERM)
    run.wait()

    asked, last = steps_of(1)[-1] + 1, steps_of(3)[-1] + 1
    assert [(said["start"], said["source"]) for said in run.said("source")] == [
        *((0, "fresh"), (2, "memory"), (asked, "memory"), (asked, "checkpoint"))
    ]
    assert names(tmp_path / "saved") == [f"step-{n:09d}" for n in (asked, last)]

    run = launch(3, steps=last + 3)
    assert run.wait() == 0
    assert [(said["start"], said["source"]) for said in run.said("source")] == [
        (last, "checkpoint")
    ]
    weights, expected = torch.load(tmp_path / "weights.pt")
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


def test_a_save_that_a_restart_abandoned_is_made_up_for_and_not_waited_for(start_job):
    script = """
import threading
from nvres.training.checkpoints import saving
saving._EXIT_WAIT_SECONDS = 1000
stuck, fsync = threading.Event(), os.fsync

def fsync_once_for_ever(descriptor):
    if threading.current_thread().name == "nvres-checkpoint" and not stuck.is_set():
        stuck.set()
        time.sleep(1000)
    fsync(descriptor)

@Wrapper()
def train(call: CallWrapper):
    objects = small_training()
    for step in nvres.Resume("saved", every=4, **objects).steps(7):
        if step == 4 and call.iteration == 0:
            stuck.wait()
            raise ValueError("during the save")
        take_step(**objects)

os.fsync = fsync_once_for_ever
train()
"""
    job = start_job(PRELUDE + script, ranks=1)
    assert job.wait() == [0]
    assert names(job.folder / "saved") == ["step-000000005", "step-000000007"]


def test_a_save_that_gloo_never_wakes_holds_up_no_restart_later_save_or_exit(start_job):
    script = """
import threading
from nvres.training.checkpoints import contents
write = contents.write

def write_until_a_peer_dies(staged, path, peers, progress):
    if peers.size == 2:
        # Gloo ends a process that is sent more than it expects, so rank 1 dies mid-transfer.
        dist.broadcast(torch.ones(1 if peers.rank else 1 << 24), 0, group=peers.group)
    return write(staged, path, peers, progress)

@Wrapper()
def train(call: CallWrapper):
    dist.init_process_group("gloo")
    objects = small_training()
    for step in nvres.Resume("saved", every=4, **objects).steps(7):
        if step == 4 and call.iteration == 0:
            idle()
        take_step(**objects)
    dist.destroy_process_group()

contents.write = write_until_a_peer_dies
train()
say(stuck=sum(thread.name == "nvres-checkpoint" for thread in threading.enumerate()))
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, -signal.SIGABRT]
    assert job.said("stuck") == [{"stuck": 1, "process": 0}]
    assert names(job.folder / "saved")[-1] == "step-000000007"


def test_shards_that_pose_as_replicas_are_warned_of(start_job):
    script = """
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
expert, stage, trunk = (torch.nn.Linear(2, 2) for _ in range(3))
trunk = DistributedDataParallel(trunk)
nvres.Resume(None, per_rank=["stage"], expert=expert, stage=stage, trunk=trunk).restore()
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, 0]
    assert re.findall(r"the weights of (\w+) differ", job.output) == ["expert"]


SIGTERM_SCRIPT = """
dist.init_process_group("gloo")
objects = small_training()
objects["model"] = DistributedDataParallel(objects["model"])
loader = torch.utils.data.DataLoader(range(100), num_workers=1)
resume = nvres.Resume("saved", None, grace=float(sys.argv[1]), **objects)
for step, _ in resume.batches(loader, 10**6):
    take_step(**objects)
    say(step=step)
    time.sleep(0.01)
"""


def test_sigterm_to_every_process_saves_first_though_loader_workers_get_it_too(start_job):
    job = start_job(PRELUDE + SIGTERM_SCRIPT, ranks=2, args=[1000])
    job.until(lambda: len(job.said("step")) > 4)
    for rank in job.ranks:
        os.killpg(rank.pid, signal.SIGTERM)
    assert all(code in (143, -signal.SIGTERM) for code in job.wait())
    last = job.said("step")[-1]["step"]
    assert names(job.folder / "saved") == [f"step-{last + 1:09d}"]
    assert job.output.count(f"SIGTERM: saved the checkpoint of step {last + 1} as ") == 1


@pytest.mark.parametrize("harm", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "dead"])
def test_sigterm_ends_a_rank_whose_peer_is_gone(start_job, harm):
    job = start_job(PRELUDE + SIGTERM_SCRIPT, ranks=2, args=[0.5])
    job.until(lambda: len(job.said("step")) > 4)
    job.ranks[1].signal(signal.SIGSTOP)
    job.ranks[0].signal(signal.SIGTERM)
    job.ranks[1].signal(harm)
    job.until(lambda: job.ranks[0].code)
    assert not list(job.folder.glob("saved/step-*"))
