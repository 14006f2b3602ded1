"""State that outlives its process, in real jobs that have no checkpoint folder."""

import json
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from nvres.wire.snapshots import HEADER_BYTES
from tests.sdk.training.helpers import PRELUDE, SCRIPTS, ask_for_restart
from tests.support.cli import status
from tests.support.jobs import processes_of
from tests.support.snapshots import agent_among, buffers_of
from tests.support.waiting import until

EACH_STEP = {"NVRES_SNAPSHOT_EVERY": "1"}


@pytest.fixture
def launch(nvres_run):
    runs = []

    def start(ranks=2, env=EACH_STEP, restarts=9, **settings):
        flags = ("--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}")
        arguments = [json.dumps({"layout": "fsdp", "steps": 10} | settings)]
        runs.append(nvres_run(SCRIPTS / "layouts.py", *flags, args=arguments, env=env))
        return runs[-1]

    yield start
    for run in runs:
        run.signal(signal.SIGTERM)
        run.wait()


def finals(run):
    assert run.wait() == 0
    return dict(said["final"] for said in run.said("final"))


def starts(run, rank=0):
    return [(said["start"], said["source"]) for said in run.said("source") if said["rank"] == rank]


def losses(run):
    return [int(count) for count in re.findall(r"lost (\d+) step", run.output)]


def agent_of(home):
    return agent_among(lambda: processes_of(home))


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("fsdp", 3),
        ("pipeline", 2),
        ("zero", 2),
        ("factored", 2),
        pytest.param("hsdp", 4, marks=pytest.mark.long),
        pytest.param("fsdp+tensor", 4, marks=pytest.mark.long),
    ],
)
def test_shards_outlive_one_rank_and_all_ranks(launch, layout, ranks):
    everyone = list(range(ranks))
    faults = [
        [2, "before update", [1], "kill"],
        [4, "after update", [0], "kill"],
        [6, "after update", everyone, "raise"],
        [8, "before update", everyone, "kill"],
    ]
    run = launch(ranks, layout=layout, faults=faults)
    assert finals(run) == finals(launch(ranks, {"NVRES_SNAPSHOT_EVERY": "0"}, layout=layout))
    assert {source for _, source in starts(run)[1:]} == {"memory"}
    assert max(losses(run), default=0) <= 1 and starts(run)[-1][0] >= 7


@pytest.mark.parametrize("layout", ["ddp", "apart", pytest.param("tensor", marks=pytest.mark.long)])
def test_without_a_wrapper_all_processes_go_on_from_the_agent(launch, layout):
    """Ranks that are "apart" share the storing of their weights only while those are alike."""
    faults = [[2, "after update", [0], "kill"], [7, "before update", [1], "raise"]]
    run = launch(layout=layout, wrapped=False, faults=faults)
    assert finals(run) == finals(launch(layout=layout, wrapped=False))
    assert starts(run) == [(0, "fresh"), (2, "memory"), (7, "memory")]


def test_a_replica_that_has_just_ceased_to_be_one_is_not_given_its_peers_weights(launch):
    run = launch(layout="apart", wrapped=False, faults=[[4, "after update", [0, 1], "kill"]])
    assert finals(run) == finals(launch(layout="apart", wrapped=False))
    assert starts(run)[1] == (3, "memory") and "no rank has stored all of rank" in run.output


@pytest.mark.parametrize("layout", ["fsdp", "zero"])
def test_a_world_that_shrinks_divides_the_shards_anew(launch, layout):
    settings = {"layout": layout, "same_batch": True, "width": 7}
    run = launch(
        3, restarts=0, shrinks=True, faults=[[5, "before update", [1], "kill"]], **settings
    )
    calm = launch(1, **settings)
    assert (run.wait(), calm.wait()) == (0, 0)
    assert [(s["size"], s["start"]) for s in run.said("source")][3:] == [(2, 5)] * 2
    assert run.said("weights")[0]["weights"] == pytest.approx(
        calm.said("weights")[0]["weights"], abs=1e-5
    )


def test_replicas_are_stored_once_on_a_host(launch, home):
    run = launch(3, layout="ddp", width=40_000, faults=[[3, "before update", [0], "go"]])
    run.while_running(lambda: run.said("waiting"))
    held = buffers_of(agent_of(home))
    assert sorted(held) == [(rank, step) for rank in range(3) for step in (2, 3)]
    state_bytes = 3 * 4 * 40_000 * 10
    assert 1 < sum(held[rank, 3].stat().st_size for rank in range(3)) / state_bytes < 1.1


@pytest.mark.parametrize("where", [20, HEADER_BYTES + 1, -10], ids=["header", "tensor", "manifest"])
def test_a_damaged_snapshot_is_passed_over_for_the_one_before(launch, home, where):
    run = launch(wrapped=False, faults=[[5, "before update", [1], "go"]])
    [waiting] = run.while_running(lambda: run.said("waiting"))
    with buffers_of(agent_of(home))[1, 5].open("r+b") as file:
        at = file.seek(where, os.SEEK_SET if where > 0 else os.SEEK_END)
        os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 1]), at)
    os.kill(waiting["pid"], signal.SIGKILL)
    assert finals(run) == finals(launch(wrapped=False))
    assert starts(run)[1] == (4, "memory") and "went back to step 4" in run.output
    assert ("rank 1's can't be read: it is damaged" in run.output) == (where != 20)


def test_a_new_agent_takes_the_snapshots_over_and_none_outlives_the_job(launch, home):
    faults = [[3, "before update", [1], "go"], [6, "before update", [1], "go"]]
    run = launch(faults=faults)
    [waiting] = run.while_running(lambda: run.said("waiting"))
    (first := agent_of(home)).kill()
    until(lambda: agent_of(home) != first and len(buffers_of(agent_of(home))) == 4, "a new agent")
    os.kill(waiting["pid"], signal.SIGKILL)
    run.while_running(lambda: run.said("waiting")[1:])
    assert starts(run, 1) == [(0, "fresh"), (3, "memory")]
    held = buffers_of(agent_of(home)).values()
    assert {(path.stat().st_nlink, path.stat().st_mode & 0o777) for path in held} == {(0, 0o600)}
    run.signal(signal.SIGKILL)
    until(lambda: not any(map(still_holds, processes_of(home))), "the memory to be freed")


def still_holds(process):
    with suppress(OSError):
        return buffers_of(process)
    return False


def test_a_later_checkpoint_is_preferred(launch):
    every_four = {"NVRES_SNAPSHOT_EVERY": "4"}
    run = launch(env=every_four, wrapped=False, folder="saved", steps=10**6, seconds=0.02)
    run.while_running(lambda: "a fault costs up to 4 steps" in run.output)
    ask_for_restart("checkpoint")
    run.while_running(lambda: starts(run)[1:])
    [saved] = Path(run.log).with_name("saved").glob("step-*")
    assert starts(run)[1][0] == int(saved.name.removeprefix("step-")) and not losses(run)


def test_short_steps_get_fewer_snapshots_and_the_job_says_what_a_fault_costs(launch):
    run = launch(env={}, steps=10**6, wrapped=False)
    line = run.while_running(
        lambda: re.search(r"a fault costs up to ([\d,]+) steps: .*", run.output)
    )
    assert "snapshots may take 2% of the time" in line[0]
    cost = until(lambda: status().get("fault_cost"), "the cost in the status")
    assert cost["rank"] == cost["all_ranks"] > 1 and cost["host"] is None
    os.kill(run.said("source")[0]["pid"], signal.SIGKILL)
    run.while_running(lambda: starts(run)[1:])
    assert starts(run)[1][0] >= 2 and starts(run)[1][1] == "memory"


def test_snapshots_that_would_not_fit_are_not_taken(launch, home):
    env = {"NVRES_SNAPSHOT_MEMORY": "1e-9"}
    run = launch(env=env, wrapped=False, faults=[[5, "before update", [1], "go"]])
    [waiting] = run.while_running(lambda: run.said("waiting"))
    assert re.search(
        r"a fault costs all steps since the start.*: snapshots need .* MiB", run.output
    )
    assert not buffers_of(agent_of(home))
    os.kill(waiting["pid"], signal.SIGKILL)
    assert run.wait() == 0 and "went back to step 0" in run.output


@pytest.mark.parametrize("name", ["NVRES_SNAPSHOT_EVERY", "NVRES_SNAPSHOT_MEMORY"])
def test_a_setting_that_makes_no_sense_is_refused(launch, name):
    run = launch(1, {name: "50%"}, restarts=0, wrapped=False)
    assert run.wait() == 1 and re.search(f"{name} takes .*, not '50%'", run.output)


def run_script(nvres_run, script, every=1):
    flags = ("--standalone", "--nproc-per-node=2", "--max-restarts=1")
    run = nvres_run(PRELUDE + script, *flags, env={"NVRES_SNAPSHOT_EVERY": str(every)})
    assert run.wait() == 0
    return run


def test_no_training_is_given_the_snapshots_of_another(nvres_run):
    script = """
dist.init_process_group("gloo")
for fold in range(3):
    if Path(f"done-{fold}").exists():
        continue
    objects = small_training(seed=fold)
    for step in start(nvres.Resume(None, **objects)).steps(4):
        take_step(**objects)
        dist.barrier()
        if (fold, step, dist.get_rank()) == (1, 2, 0) and first_time("kill"):
            os.kill(os.getpid(), 9)
    Path(f"done-{fold}").touch()
"""
    run = run_script(nvres_run, script)
    assert [said["start"] for said in run.said("start")] == [[0, "fresh"]] * 4
    assert "a restart could take for an earlier one" in run.output


def test_a_second_call_of_the_function_begins_afresh(nvres_run):
    script = """
@Wrapper()
def train():
    objects = build()
    for step in start(nvres.Resume(None, **objects)).steps(3):
        take_step(**objects)

train()
train()
"""
    assert [s["start"] for s in run_script(nvres_run, script).said("start")] == [[0, "fresh"]] * 2


def test_state_that_no_snapshot_can_hold_is_named_and_training_goes_on(nvres_run):
    script = """
class Odd:
    state_dict = lambda self: {"rule": lambda: 1}
    load_state_dict = lambda self, state: None

objects = build()
for step in nvres.Resume(None, odd=Odd(), **objects).steps(4):
    take_step(**objects)
"""
    output = run_script(nvres_run, script).output
    assert "can't take a snapshot" in output and "<lambda>" in output
    assert "a fault costs all steps since the start" in output


def test_weights_that_hold_nan_do_not_replace_the_last_good_snapshot(nvres_run):
    script = """
objects = build()
for step in start(nvres.Resume(None, **objects)).steps(6):
    take_step(**objects)
    if step == 3 and not Path("once-raise").exists():
        next(objects["model"].parameters()).data[0] = math.nan
    if step == 4 and dist.get_rank() == 0 and first_time("raise"):
        raise ValueError("the loss is NaN")
"""
    run = run_script(nvres_run, script)
    assert [said["start"] for said in run.said("start")] == [[0, "fresh"], [3, "memory"]]


def test_a_snapshot_changes_none_of_fsdp_s_collectives(nvres_run):
    """After a forward pass with no backward one, `state_dict` would reshard the root."""
    script = """
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(4, 4))
optimizer, sharded = torch.optim.SGD(model.parameters()), []
for step in nvres.Resume(None, model=model, optimizer=optimizer).steps(5):
    sharded.append(hasattr(model.weight, "placements"))
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    step and model(torch.ones(4))
say(sharded=sharded)
"""
    [first, second] = run_script(nvres_run, script).said("sharded")
    assert first == second == {"sharded": [True, True, False, False, False]}


def test_updates_that_are_never_seen_still_get_a_snapshot_now_and_then(nvres_run):
    script = """
objects = build()
for step in start(nvres.Resume(None, **objects)).steps(70):
    objects["model"](torch.randn(6, 4)).sum().backward()
    if step == 68 and dist.get_rank() == 0 and first_time("raise"):
        raise ValueError("once")
"""
    run = run_script(nvres_run, script)
    assert [said["start"] for said in run.said("start")] == [[0, "fresh"], [65, "memory"]]


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), 9)", "1 / 0"], ids=["kill", "exception"])
def test_gradients_that_fsdp_has_yet_to_reduce_are_not_dropped(nvres_run, fault):
    script = f"""
from torch.distributed.fsdp import fully_shard

def train(steps):
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for step in steps(model, optimizer):
        if step == 6 and dist.get_rank() == 1 and first_time("fault"):
            {fault}
        model.set_requires_gradient_sync(step % 4 == 3)
        model(torch.randn(4) + dist.get_rank()).square().sum().backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.full_tensor()

@Wrapper()
def compare():
    dist.init_process_group("gloo")
    ours = train(lambda m, o: start(nvres.Resume("saved", 1, model=m, optimizer=o)).steps(12))
    assert_same(ours, train(lambda *_: range(12)))

compare()
"""
    run = run_script(nvres_run, script)
    assert [said["start"] for said in run.said("start")] == [[0, "fresh"], [4, "memory"]]
    assert all(int(path.name[5:]) % 4 == 0 for path in run.log.with_name("saved").glob("step-*"))


def test_a_fault_after_the_function_has_returned_costs_no_step(nvres_run):
    script = """
@Wrapper()
def train():
    objects = build()
    for step in start(nvres.Resume(None, **objects)).steps(10):
        take_step(**objects)

train()
dist.barrier()
dist.get_rank() == 0 and first_time("export") and os.kill(os.getpid(), 9)
dist.barrier()
"""
    run = run_script(nvres_run, script, every=4)
    assert [said["start"] for said in run.said("start")] == [[0, "fresh"], [10, "memory"]]
    assert "had ended at step 10 before the restart" in run.output
