"""On a torch that has changed a private API, one feature goes off, loudly, and the job trains."""

import re

import pytest
import torch

from nvres.torch_private.fallback import Feature, patched
from tests.sdk.launch.scripts import WRAPPED, stepped
from tests.support.cli import nvres, status

C10D = "torch.distributed.distributed_c10d"
DDP = "torch.nn.parallel.DistributedDataParallel"
AGENT = "torch.distributed.elastic.agent.server.local_elastic_agent.LocalElasticAgent"
CHANGE = """
import os
from tests.sdk.torch_private.changed_torch import change
change(*os.environ["CHANGE"].split())
"""
TRAIN = """
import os, pathlib, signal, sys
import nvres, torch, torch.distributed as dist
from nvres.rank.runtime import get_runtime
from tests.support.jobs import say

def train(steps):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(torch.ones(2, 2))
    for _ in steps(model=model, optimizer=optimizer):
        for batch in loader:
            replica(batch).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    say(weight=model.weight.tolist())

def fail_once(step):
    if step and not (mark := pathlib.Path(f"failed{step}")).exists():
        mark.touch()
        if step == 1:
            raise ValueError("once")
        os.kill(os.getpid(), signal.SIGKILL)

def steps(**objects):
    for step in nvres.Resume("checkpoints", every=100, **objects).steps(3):
        say(step=step)
        dist.barrier()
        if "--faults" in sys.argv and dist.get_rank() == 1:
            fail_once(step)
        with nvres.section("step"):
            yield step
    get_runtime().progress.pulse()  # Else the job may end before the link's thread has looked.

nvres.watch()
nvres.inprocess.Wrapper()(train)(steps)
"""

IN_A_RANK = {
    "hiding from torch.compile": [
        "takes torch._C._dynamo.eval_frame.set_code_exec_strategy",
        "gone torch._dynamo.variables.nn_module.unpatched_nn_module_call",
    ],
    "watching data loading": ["gone torch.utils.data.dataloader._BaseDataLoaderIter"],
    "watching backward passes": ["gone torch.autograd._engine_run_backward"],
    "watching optimizer steps": ["gone torch.optim.Optimizer.profile_hook_step"],
    "watching the waits of DistributedDataParallel": [f"gone {DDP}._pre_forward"],
    "telling recomputation from forward passes": [
        "gives torch._C._current_graph_task_id",
    ],
    "timing the wait for gradients": [
        "gone torch.autograd.Variable._execution_engine",
        "gone torch._dynamo.compiled_autograd.compiled_autograd_enabled",
    ],
    "counting collectives": [
        f"gives {C10D}.ProcessGroup._get_sequence_number_for_group",
    ],
    "reading process groups": [
        f"gone {C10D}._world.pg_names",
        f"takes {C10D}.ProcessGroup._get_backend",
    ],
    "restarting in place": [
        f"takes {C10D}._new_process_group_helper",
        f"gone {C10D}._world.tags_to_pg",
        f"gone {C10D}.ProcessGroup.shutdown",
        f"gone {DDP}._remove_autograd_hooks",
    ],
    "avoiding Inductor's static launcher": ["unimportable torch._inductor.config"],
}
IN_THE_LAUNCHER = {
    "nvres-run's supervision": [
        f"gone {AGENT}._invoke_run",
        f"takes {AGENT}._rendezvous",
        "gone torch.distributed.elastic.multiprocessing.tail_log.TailLog",
    ],
    "torchelastic's file timer": [f"gone {AGENT}._setup_local_watchdog"],
    "the warm start": [f"gone {DDP}._ddp_init_helper"],
    "connecting early to the store": ["takes torch.distributed.rendezvous:._create_c10d_store"],
}


def cases(table):
    return [
        pytest.param(name, change, id=f"{change.split()[0]} {change.rsplit('.', 1)[1]}")
        for name, changes in table.items()
        for change in changes
    ]


def turned_off(output):
    version = re.escape(torch.__version__)
    return re.findall(rf"nvres: (.+) is off on torch {version}, .* upgrade nvres or ", output)


@pytest.fixture(scope="module")
def weight():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        for _ in range(2):
            model(torch.ones(1, 2)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.tolist()


@pytest.fixture
def changed_launcher(tmp_path):
    entry = tmp_path / "entry.py"
    entry.write_text(CHANGE + "from nvres.launch.cli import main\nmain()")
    return entry


def test_on_this_torch_nothing_is_off_and_a_fault_and_a_death_change_no_weight(nvres_run, weight):
    run = nvres_run(TRAIN, "--nproc-per-node=2", "--max-restarts=1", args=["--faults"])
    assert run.wait() == 0
    assert "rank 1: ValueError: once; restarting" in run.output
    assert "replacing processes for generation 2" in run.output
    assert [facts["step"] for facts in run.said("step")].count(0) == 2, "it went back to the start"
    assert (run.said("weight"), turned_off(run.output)) == ([{"weight": weight}] * 2, [])


@pytest.mark.parametrize(("feature", "change"), cases(IN_A_RANK))
def test_a_rank_trains(start_job, weight, feature, change):
    job = start_job(CHANGE + TRAIN, ranks=1, env={"CHANGE": change})
    assert job.wait() == [0]
    assert job.said("weight") == [{"weight": weight, "process": 0}]
    assert turned_off(job.output) == [feature]
    assert "Traceback" not in job.output


@pytest.mark.parametrize(("feature", "change"), cases(IN_THE_LAUNCHER))
def test_the_launcher_launches(nvres_run, changed_launcher, feature, change):
    flags = ("--standalone", "--hang-timeout=60")
    run = nvres_run("print('trained')", *flags, env={"CHANGE": change}, entry=changed_launcher)
    assert run.wait() == 0
    assert ("trained" in run.output, turned_off(run.output)) == (True, [feature])


@pytest.mark.parametrize(
    "change",
    [f"gone {C10D}._world", f"gone {C10D}.rendezvous", f"takes {C10D}._update_default_pg"],
    ids=["no registry", "no redirection", "found out at the fault"],
)
def test_processes_are_replaced_in_place_of_a_restart_in_place(
    nvres_run, changed_launcher, tmp_path, change
):
    flags = ("--nproc-per-node=2", "--max-restarts=1")
    run = nvres_run(WRAPPED, *flags, env={"CHANGE": change}, entry=changed_launcher)
    before = {facts["pid"] for facts in stepped(run, 0, 2)}
    (tmp_path / "raise1").touch()
    assert not before & {facts["pid"] for facts in stepped(run, 1, 2)}
    assert nvres("restart", "--yes")[0] == 0
    stepped(run, 2, 2)  # An operator's restart is still free.
    restarts = [(restart["cause"], restart["how"]) for restart in status()["restarts"]]
    assert restarts == [("exception", "replaced"), ("operator", "replaced")]
    (tmp_path / "finish").touch()
    assert run.wait() == 0
    assert len(set(turned_off(run.output))) == 1
    assert "Traceback" not in run.output


def test_with_no_launcher_an_operator_is_refused_and_a_fault_ends_the_job(start_job):
    job = start_job(CHANGE + WRAPPED, ranks=2, env={"CHANGE": f"gone {C10D}._update_default_pg"})
    stepped(job, 0, 2)
    refusal = nvres("restart", "--yes")
    assert refusal[0] != 0 and "start it with nvres-run" in str(refusal)
    (job.folder / "raise1").touch()
    assert job.wait() == [1, 1]
    assert "ValueError: asked" in job.output


def test_a_compiled_model_trains_though_nvres_cannot_hide(start_job, weight):
    script = TRAIN.replace("replica(batch)", "torch.compile(replica, backend='eager')(batch)")
    env = {"CHANGE": "gone torch._C._dynamo.eval_frame._FrameAction"}
    job = start_job(CHANGE + script, ranks=1, env=env)
    assert job.wait() == [0]
    assert job.said("weight") == [{"weight": weight, "process": 0}]
    assert turned_off(job.output) == ["hiding from torch.compile"]


def test_ranks_meet_over_gloo_without_the_check_between_hosts(start_job):
    script = """
import torch.distributed as dist
from nvres.torch_private import gloo_setup
dist.init_process_group("gloo")
dist.barrier(gloo_setup.new_group(bool))
dist.destroy_process_group()
"""
    job = start_job(CHANGE + script, ranks=2, env={"CHANGE": f"gone {C10D}._get_default_store"})
    assert job.wait() == [0, 0]
    assert turned_off(job.output) == ["checking gloo between hosts"] * 2


def test_workers_are_not_bound_if_torch_cannot_say_where(start_job):
    pytest.importorskip("torch.numa.binding", reason="torch 2.8 has no --numa-binding")
    script = (
        "from nvres.torch_private import startup\nassert startup.cpus_near_gpu(0, True) is None"
    )
    env = {"CHANGE": "takes torch.numa.binding._get_logical_cpus_to_bind_to"}
    job = start_job(CHANGE + script, ranks=1, env=env)
    assert (job.wait(), turned_off(job.output)) == ([0], ["--numa-binding"])


def test_the_users_own_errors_are_not_taken_for_torchs(start_job):
    script = """
        import nvres, torch, torch.distributed as dist
        from tests.support.jobs import say

        def mistake(*_):
            raise AttributeError("mine")

        class Data:
            __len__, __getitem__ = lambda _: 1, mistake

        def backward():
            loss = torch.ones(1, requires_grad=True).sum()
            loss.register_hook(mistake)
            loss.backward()

        @nvres.inprocess.Wrapper()
        def train():
            model = torch.nn.Linear(1, 1)
            model.forward = mistake
            for call in (
                lambda: dist.init_process_group("gloo", timeout="mine"),
                lambda: dist.init_process_group("gloo") or dist.all_reduce("mine"),
                lambda: next(iter(torch.utils.data.DataLoader(Data()))),
                model,
                backward,
                lambda: torch.optim.SGD(model.parameters()).step(mistake),
            ):
                try:
                    call()
                except (AttributeError, TypeError):
                    say(raised=True)

        nvres.watch()
        train()
    """
    job = start_job(script, ranks=1)
    assert job.wait() == [0]
    assert (len(job.said("raised")), turned_off(job.output)) == (6, [])


@pytest.mark.parametrize("argument", ["bad for both", "out of memory"])
def test_an_error_that_is_no_change_in_torch_leaves_the_feature_on(argument):
    feature = Feature("adding", instead="Nothing")

    @feature.or_else(lambda value: value + 1)
    def add(value):
        raise RuntimeError(value) if value == "out of memory" else TypeError(value)

    with pytest.raises(RuntimeError if argument == "out of memory" else TypeError):
        add(argument)
    assert feature.is_on


def test_a_patched_method_of_a_compiled_class_is_put_back_as_it_was():
    kind = torch.distributed.ProcessGroupGloo
    before = vars(kind)["__init__"]
    with pytest.raises(KeyError), patched(kind, "__init__", print):
        assert kind.__init__ is print
        raise KeyError
    assert vars(kind)["__init__"] is before
    with pytest.raises(AttributeError), patched(kind, "absent", print):
        pass
