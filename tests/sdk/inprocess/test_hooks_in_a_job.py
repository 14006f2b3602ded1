"""The hooks and policies as a script written for NVRx uses them, in real processes."""

import re

PRELUDE = """
import os, time
import torch, torch.distributed as dist
from nvres import inprocess
from nvres.inprocess import Compose, nested_restarter as nested, rank_assignment as ranks
from tests.support.jobs import say

ME = int(os.environ["RANK"])

def note(name, state):
    error = state.fn_exception and type(state.fn_exception).__name__
    say(hook=name, iteration=state.iteration, active=state.active_rank, error=error)
    return state

def noting(base, name):
    return type("Noting", (base,), {"__call__": lambda _, state: note(name, state)})()

class OlderCheck(inprocess.health_check.HealthCheck):
    def __call__(self, state, train_ex=None):
        assert train_ex is state.fn_exception
        return note("older check", state), train_ex

def hooks(**limits):
    return dict(
        initialize=Compose(
            noting(inprocess.initialize.Initialize, "initialize"),
            nested.NestedRestarterHandlingCompleted(),
            inprocess.initialize.RetryController(**limits),
        ),
        abort=Compose(
            inprocess.abort.AbortTorchDistributed(),
            nested.NestedRestarterHandlingStarting(),
            noting(inprocess.abort.Abort, "abort"),
        ),
        finalize=Compose(
            inprocess.finalize.ThreadedFinalize(60, say, kwargs={"hook": "threaded"}),
            noting(inprocess.finalize.Finalize, "finalize"),
        ),
        health_check=Compose(
            inprocess.health_check.FaultCounter(max_rank_faults=1),
            inprocess.health_check.CudaHealthCheck(),
            inprocess.health_check.ChainedGPUHealthCheck(),
            inprocess.health_check.ChainedNVLHealthCheck(),
            inprocess.health_check.ChainedNicHealthCheck(),
            OlderCheck(),
            noting(inprocess.health_check.HealthCheck, "check"),
        ),
        completion=Compose(
            noting(inprocess.completion.Completion, "completion"), nested.NestedRestarterFinalized()
        ),
        terminate=Compose(
            noting(inprocess.terminate.Terminate, "terminate"), nested.NestedRestarterAborted()
        ),
    )

def train(faults, call: inprocess.CallWrapper):
    dist.init_process_group("gloo")
    members = [None] * dist.get_world_size()
    dist.all_gather_object(members, ME)
    say(hook="function", iteration=call.iteration, members=members)
    if call.iteration < len(faults):
        dist.barrier()
        if faults[call.iteration] == ME:
            raise ValueError("staged")
        dist.barrier()
    return members
"""
BEFORE = ["initialize", "check", "older check", "function"]
AFTER_FAULT = ["abort", "finalize", "threaded", "check", "older check"]


def hooks_of(job, process):
    return [said["hook"] for said in job.said("hook") if said["process"] == process]


def restarter_states(rank):
    return re.findall(r"^\[NestedRestarter\] name=\[InProcess\] state=(.*)$", rank.output, re.M)


def test_hooks_run_in_order_and_a_spare_replaces_the_rank_that_keeps_failing(start_job):
    script = """
policy = Compose(ranks.MaxActiveWorldSize(3), ranks.FillGaps())
try:
    say(result=inprocess.Wrapper(rank_assignment=policy, **hooks())(train)([1, 1]))
except inprocess.exception.HealthCheckError as error:
    say(result=type(error.__cause__).__name__)
"""
    job = start_job(PRELUDE + script, ranks=5)
    assert job.wait() == [0] * 5

    results = [said["result"] for said in job.said("result")]
    assert results == [[0, 4, 2], "FaultCounterExceeded", [0, 4, 2], None, [0, 4, 2]]
    assert hooks_of(job, 0) == (BEFORE + AFTER_FAULT) * 2 + BEFORE + ["completion"]
    assert hooks_of(job, 1) == (BEFORE + AFTER_FAULT) * 2 + ["terminate"]
    assert "function" not in hooks_of(job, 3) and hooks_of(job, 3)[-1] == "completion"

    checks = [said for said in job.said("hook") if said["hook"] == "older check"]
    assert [(s["process"], s["iteration"]) for s in checks if s["error"]] == [(1, 0), (1, 1)]
    starts = [said for said in job.said("hook") if said["hook"] == "initialize"]
    *as_spare, promoted = [said["active"] for said in starts if said["process"] == 4]
    assert not any(as_spare) and promoted == 1

    handling = ["handling stage=starting", "handling stage=completed"]
    assert restarter_states(job.ranks[0]) == ["initialize", *handling * 2, "finalized"]
    assert not any(restarter_states(rank) for rank in job.ranks[1:])


def test_a_keyed_policy_drops_a_whole_pair_and_retry_controller_ends_the_job(start_job):
    script = """
pairs = ranks.FilterCountGroupedByKey(lambda state: str(state.initial_rank // 2), lambda n: n == 2)
policy = Compose(ranks.ActivateAllRanks(), ranks.ShiftRanks(), pairs)
try:
    inprocess.Wrapper(rank_assignment=policy, **hooks(max_iterations=3))(train)([2, 2, 1])
except BaseException as error:
    say(error_type=type(error).__name__, aborts=isinstance(error, inprocess.exception.RestartAbort))
"""
    job = start_job(PRELUDE + script, ranks=4)
    job.wait()

    endings = job.said("error_type")
    assert [said["aborts"] for said in endings] == [True, True, False, False]
    assert [said["error_type"] for said in endings[2:]] == ["HealthCheckError", "RankDiscarded"]
    worlds = [said["members"] for said in job.said("members") if said["process"] == 0]
    assert worlds == [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1]]
    assert all(hooks_of(job, process)[-1] == "terminate" for process in range(4))
    assert restarter_states(job.ranks[0])[-1] == "aborted"


def test_a_tree_swaps_in_a_spare_host_when_a_process_dies(start_job):
    script = """
reserve = ranks.LayerFlag.RESERVE
policy = ranks.Tree([
    ranks.Layer(min_ranks=4, max_ranks=4, flag=reserve),
    ranks.Layer(min_ranks=2, max_ranks=2, key_or_fn=lambda s: f"host{s.rank // 2}", flag=reserve),
])

@inprocess.Wrapper(rank_assignment=policy)
def die_once(call: inprocess.CallWrapper):
    members = train([], call)
    if ME == 0:
        os.kill(os.getpid(), 9)
    dist.barrier()
    return members

try:
    say(result=die_once())
except ranks.RankDiscarded:
    say(result="discarded")
"""
    job = start_job(PRELUDE + script, ranks=6)
    assert job.wait() == [-9, 0, 0, 0, 0, 0]
    assert [said["result"] for said in job.said("result")] == ["discarded", *[[4, 5, 2, 3]] * 4]
