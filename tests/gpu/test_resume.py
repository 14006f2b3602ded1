"""`Resume` keeps the CPU's lead where it can do that exactly, and else waits for the device."""

import pytest

from tests.gpu.scenarios import causes, processes, script, weights

FUSED = {"resume": {}, "fused": True}
LEAD = """
    if at.step == 4 and at.place == "start":
        gpu.synchronize()
        work_for(1.5)
    if at.step == 6 and at.place == "end":
        say(lead=at.lead)
"""
RAISES_WHILE_AHEAD = """
    if at.step == 4 and at.place == "start" and not at.call.iteration:
        gpu.synchronize()
        work_for(1.5)
    if at(1, 7):
        raise ValueError("a fault")
"""


def leads(job):
    return {said["lead"] for said in job.said("lead")}


@pytest.mark.parametrize(
    ("settings", "lead"),
    [(FUSED, 2), ({"resume": {"undo": True}}, 2), ({"resume": {}}, 0)],
    ids=["fused", "undo", "neither"],
)
@pytest.mark.usefixtures("no_snapshots")
def test_the_cpu_s_lead_and_the_weights_with_no_fault(start_job, undisturbed, settings, lead):
    expected = undisturbed(2, fused=settings.get("fused", False))
    job = start_job(script(LEAD, **settings), 2)
    assert job.wait() == [0, 0]
    assert leads(job) == {lead}
    assert weights(job, "finished") == {11: expected[11]}


def test_a_restart_goes_on_from_the_device_s_step_and_not_the_cpu_s(start_job, undisturbed):
    expected = undisturbed(2, fused=True)
    job = start_job(script(RAISES_WHILE_AHEAD, **FUSED), 2)
    assert job.wait() == [0, 0]
    assert weights(job, "finished") == {11: expected[11]}
    again = {(start["source"], start["step"]) for start in job.said("source") if start["run"]}
    assert again == {("memory", 4)}
    assert causes(job) == [("exception", [1])]


def test_the_last_run_s_model_is_freed_before_the_next_begins(start_job):
    fault = """
        if at.place == "start" and at.step == at.first_step:
            say(alive=[model() is not None for model in models])
            models.append(weakref.ref(at.model[0].weight))
        if at(1, 5):
            raise ValueError("a fault")
    """
    job = start_job(script(fault, before="import weakref; models = []", **FUSED), 2)
    assert job.wait() == [0, 0]
    assert [said["alive"] for said in job.said("alive")] == [[], [False]] * 2


@pytest.mark.parametrize("again", [False, True], ids=["one fault", "a second while building"])
def test_the_state_leaves_the_device_only_if_the_next_run_fails_to_take_it_up(
    start_job, undisturbed, again
):
    watch = f"""
        from nvres.training.resume import _kept
        create_group = dist.init_process_group

        def look_and_create_group(*arguments):
            for kept in _kept.values():
                say(on_host=kept.state.objects["model"].tensors["0.weight"].is_cpu)
            create_group(*arguments)
            if {again} and _kept and not (mark := Path(f"failed {{os.getpid()}}")).exists():
                mark.touch()
                raise torch.OutOfMemoryError

        dist.init_process_group = look_and_create_group
    """
    fault = """
        if at.step == 5 and at.place == "start" and not at.call.iteration:
            gpu.synchronize()
            raise ValueError("a fault")
    """
    expected = undisturbed(1, fused=True)
    job = start_job(script(fault, before=watch, **FUSED), 1)
    assert job.wait() == [0]
    assert [said["on_host"] for said in job.said("on_host")] == [False, True][: 1 + again]
    assert [start["source"] for start in job.said("source")] == ["fresh", "memory"]
    assert weights(job, "finished") == {11: expected[11]}


IDIOMS = {
    "a weight is changed by hand": """
    if at.place == "end":
        with torch.no_grad():
            at.model[0].bias.mul_(0.9)
""",
    "through .data": """
    if at.place == "end":
        at.model[0].bias.data.mul_(0.9)
""",
    "in the optimizer's hook": """
    if at.place == "start" and at.step == at.first_step:
        at.optimizer.register_step_post_hook(lambda *_: at.model[0].bias.data.mul_(0.9))
""",
    "by a collective after the update": """
    if at.place == "end":
        dist.broadcast(at.model[0].bias.data, 1)
""",
    "a scaler skips some updates": """
    if at.place == "update":
        at.optimizer.found_inf = torch.full((), float(at.step % 3 == 2), device=at.device)
    if at.place == "end":
        del at.optimizer.found_inf
""",
    "a parameter gets its first gradient late": """
    if at.place == "update" and at.step < 5:
        at.model[0].bias.grad = None
""",
}


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_a_restart_is_exact_whatever_else_a_step_does(start_job, idiom):
    calm = start_job(script(idiom, fused=True), 2)
    assert calm.wait() == [0, 0]
    job = start_job(script(idiom + RAISES_WHILE_AHEAD, **FUSED), 2)
    assert job.wait() == [0, 0]
    assert weights(job, "finished") == weights(calm, "finished")
    assert {start["source"] for start in job.said("source") if start["run"]} <= {"memory", "peer"}


def test_a_change_through_data_before_the_update_makes_the_cpu_wait(start_job):
    idiom = """
    if at.place == "forward":
        at.model[0].bias.data.mul_(0.9)
"""
    job = start_job(script(idiom + LEAD, **FUSED), 2)
    assert job.wait() == [0, 0]
    assert leads(job) == {0}


@pytest.mark.parametrize(
    "change",
    [
        "at.model[0].bias.detach().mul_(0.9)",
        "at.model[0].bias.data.mul_(0.9)",
        "at.optimizer.state[at.model[0].bias]['exp_avg'].zero_()",
    ],
)
@pytest.mark.usefixtures("no_snapshots")
def test_a_change_by_hand_that_comes_as_a_surprise_costs_the_state_and_says_so(start_job, change):
    surprise = f"""
    if at.place == "end" and at.step == 5:
        {change}
        Path(f"changed by {{at.rank}}").touch()
        until(Path("changed by 0").exists)
"""
    calm = start_job(script(surprise, fused=True), 2)
    assert calm.wait() == [0, 0]
    job = start_job(script(surprise + RAISES_WHILE_AHEAD.replace("7", "6"), **FUSED), 2)
    assert job.wait() == [0, 0]
    assert weights(job, "finished") == weights(calm, "finished")
    assert "went back to step 0, and lost" in job.output


@pytest.mark.parametrize("keeps_a_buffer", [False, True], ids=["ahead", "with its own buffer"])
def test_a_killed_rank_gets_back_its_device_s_random_numbers(nvres_run, keeps_a_buffer):
    fault = f"""
        if at.place == "start" and at.step == 0:
            gpu.manual_seed(at.rank)
            if {keeps_a_buffer}:
                at.model.register_buffer("total", torch.zeros((), device=at.device))
        if at.place == "forward":
            draws[at.step] = torch.empty((), device=at.device).uniform_()
            if {keeps_a_buffer}:
                at.model.total += draws[at.step]
        if at(1, 7, "backward"):
            os.kill(os.getpid(), signal.SIGKILL)
        if at.step == 11 and at.place == "end":
            gpu.manual_seed(at.rank)
            expected = [torch.empty((), device=at.device).uniform_() for _ in range(12)]
            assert all(draw.equal(expected[step]) for step, draw in draws.items())
            assert not {keeps_a_buffer} or at.model.total.equal(sum(expected))
    """
    source = script(fault, before="draws = {}", **FUSED)
    run = nvres_run(source, "--nproc-per-node=2", "--max-restarts=1")
    assert run.wait() == 0
    assert causes(run) == [("died", [1])]
    assert {start["source"] for start in run.said("source") if start["run"]} == {"memory", "peer"}


def test_a_copy_of_the_state_that_outlasts_hard_timeout_is_no_hang(nvres_run):
    slow_copies = """
        to = torch.Tensor.to

        def slowly(tensor, *args, **kwargs):
            time.sleep(0.4 * bool(kwargs.get("copy")))
            return to(tensor, *args, **kwargs)

        torch.Tensor.to = slowly
        outliving = []
    """
    fault = """
        outliving.append(at.optimizer)  # Or there would be nothing to copy.
        if at(1, 5):
            raise ValueError("a fault")
    """
    wrapper = {"soft_timeout": 3, "hard_timeout": 3.5}
    source = script(fault, before=slow_copies, wrapper=wrapper, resume={})
    run = nvres_run(source, "--nproc-per-node=2", "--max-restarts=1")
    assert run.wait() == 0
    assert processes(run) == [1, 1]
    assert {start["source"] for start in run.said("source") if start["run"]} <= {"memory", "peer"}


def test_a_script_that_never_sets_its_device_makes_no_context_on_another(
    start_job, undisturbed, two_gpus
):
    fault = """
        if at(1, 5):
            raise ValueError("a fault")
        if at.step == 11 and at.place == "end":
            say(contexts=[torch._C._cuda_hasPrimaryContext(n) for n in (0, 1)], rank=at.rank)
    """
    expected = undisturbed(2, fused=True)
    job = start_job(script(fault, make_current=False, **FUSED), 2)
    assert job.wait() == [0, 0]
    assert weights(job, "finished") == {11: expected[11]}
    assert [said["contexts"] for said in job.said("contexts")] == [[True, False], [False, True]]
