"""Trouble with the disk, the numbers or a rank while the state is being restored or saved."""

import re

import pytest

from tests.sdk.training.helpers import PRELUDE, names, starts

TWO = "--nproc-per-node=2", "--max-restarts=3"


def test_a_restart_never_touches_the_checkpoint_disk(nvres_run, tmp_path):
    script = """
def refuse(event, arguments):
    if event.startswith(("os.", "open")) and "saved" in str(arguments[:1]) and Path("out").exists():
        idle()

@Wrapper()
def train(call: CallWrapper):
    objects = build()
    for step in start(nvres.Resume("saved", 2, **objects)).steps(6):
        if step == 3 and call.iteration == 0:
            until(lambda: not any(t.name == "nvres-checkpoint" for t in threading.enumerate()))
            dist.barrier()
            Path("out").touch()
            os.kill(os.getpid(), 9) if dist.get_rank() == 0 else idle()
        Path("out").unlink(missing_ok=True)
        take_step(**objects)

sys.addaudithook(refuse)
train()
"""
    run = nvres_run(PRELUDE + script, *TWO)
    assert run.wait() == 0
    assert starts(run) == [(0, "fresh"), (3, "peer")]
    assert names(tmp_path / "saved") == [f"step-00000000{n}" for n in (2, 4, 6)]


@pytest.mark.usefixtures("no_snapshots")
def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(nvres_run):
    script = """
@Wrapper(max_repeated_faults=1)
def train():
    objects = build()
    for step in start(nvres.Resume("saved", undo=False, **objects)).steps(6):
        take_step(**objects)
        if step == 3:
            dist.get_rank() == 0 and (shutil.rmtree("saved"), Path("saved").touch())
            dist.barrier()
            raise ValueError("after the update")
train()
"""
    run = nvres_run(PRELUDE + script, *TWO)
    assert run.wait() == 1
    assert starts(run) == [(0, "fresh")]
    assert "can't read the checkpoint" in run.output


def test_a_restart_does_not_get_past_a_folder_that_was_refused(start_job):
    script = """
Path("best").mkdir()
Path("best/nvres.json").touch()
Wrapper(max_repeated_faults=1)(lambda: start(nvres.Resume("best", **build())))()
"""
    job = start_job(PRELUDE + script, ranks=1)
    assert job.wait() == [1]
    assert starts(job) == [] and "is a checkpoint, and not a folder" in job.output


@pytest.mark.usefixtures("no_snapshots")
def test_a_script_that_raises_on_nan_gets_the_last_good_checkpoint(nvres_run):
    script = """
@Wrapper()
def train(call: CallWrapper):
    objects = build()
    weight = objects["model"].module[0].weight
    for step in start(nvres.Resume("saved", 2, keep=1, **objects)).steps(10):
        if step == 7 and weight.isnan().any():
            dist.barrier()
            raise ValueError("NaN")
        take_step(**objects)
        until(lambda: not any(t.name == "nvres-checkpoint" for t in threading.enumerate()))
        if step == 4 and call.iteration == 0:
            weight.data[0, 0] = math.nan
train()
"""
    run = nvres_run(PRELUDE + script, *TWO)
    assert run.wait() == 0
    assert starts(run) == [(0, "fresh"), (4, "checkpoint")]
    assert re.search(r"of step 4, and lost 3 steps: after 7 steps, model\S+ holds NaN", run.output)


@pytest.mark.parametrize("place", ["load_state_dict", "the last save"])
@pytest.mark.parametrize(
    "fault", ["idle_for_good()", "os.kill(os.getpid(), 9)"], ids=["hang", "kill"]
)
def test_a_fault_in_a_restore_or_the_last_save_is_an_ordinary_one(
    nvres_run, tmp_path, place, fault
):
    script = f"""
def maybe_fail(place):
    if place == {place!r} and os.environ["RANK"] == "1" and first_time("second"):
        {fault}

def idle_for_good():
    time.sleep(1000)

class Reader:
    def state_dict(self): return {{}}
    def load_state_dict(self, state): maybe_fail("load_state_dict")

@Wrapper(soft_timeout=4, hard_timeout=60)
def train(call: CallWrapper):
    with call.disable_hang_protection():
        objects = build()
    for step in start(nvres.Resume("saved", reader=Reader(), **objects)).steps(4):
        if step == 2 and dist.get_rank() == 0 and first_time("first"):
            raise ValueError("the first fault")
        take_step(**objects)

fsync = os.fsync
os.fsync = lambda file: maybe_fail("the last save") or fsync(file)
train()
"""
    run = nvres_run(PRELUDE + script, *TWO)
    assert run.wait() == 0
    assert starts(run)[-1] == (4 if "save" in place else 2, "memory")
    assert re.findall(r"for generation \d.*: rank (\d)", run.output) == ["0", "1"]
    assert names(tmp_path / "saved") == ["step-000000004"]


@pytest.mark.usefixtures("no_snapshots")
def test_objects_that_outlive_a_lost_state_are_built_anew_by_new_processes(nvres_run):
    script = """
objects = small_training()

@Wrapper()
def train():
    dist.init_process_group("gloo")
    for step in start(nvres.Resume(None, undo=False, **objects)).steps(4):
        take_step(**objects)
        dist.barrier()
        if step == 2 and first_time(dist.get_rank()):
            raise ValueError("after the update")
train()
expected = small_training()
for _ in range(4):
    take_step(**expected)
assert_same(objects["model"].state_dict(), expected["model"].state_dict())
"""
    run = nvres_run(PRELUDE + script, *TWO)
    assert run.wait() == 0
    assert starts(run) == [(0, "fresh")] * 2
    assert "went back to step 0, and lost 2 steps" in run.output
