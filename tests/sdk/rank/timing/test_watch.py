"""`watch()` patches torch, so each case runs in processes of its own."""

import textwrap

DELAY = 0.2
PRELUDE = f"""
import copy, gc, time
import torch, torch.distributed as dist
from torch import nn
import nvres
from nvres.rank.runtime import get_runtime
from tests.support.jobs import say
from tests.support.timings import keep_timings, medians, steps_of

keep_timings()
recorder = get_runtime().recorder
slow = set()

def delay(where):
    if where in slow:
        time.sleep({DELAY})

class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        delay("forward")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        delay("backward")
        return gradient

class Pause(nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        return Slow.apply(x)

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Pause(), nn.Dropout(), nn.Linear(4, 1))

def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
"""


def run(start_job, script, ranks=1):
    job = start_job(PRELUDE + textwrap.dedent(script), ranks=ranks)
    assert job.wait() == [0] * ranks
    return job


def assert_blamed(job, case, section):
    """The delay is rank 1's work, and rank 0's wait."""
    healthy, culprit = (said[case] for said in job.said(case))
    assert culprit[section] >= DELAY
    assert healthy[section] < DELAY / 2 < healthy["collectives"]


def test_ddp_work_is_told_from_waiting_through_accumulation_compilation_and_a_restart(start_job):
    script = """
        class Data(torch.utils.data.Dataset):
            transform = nn.Identity()

            def __len__(self):
                return 48

            def __getitem__(self, index):
                if index % 16 == 0:
                    delay("data")
                return self.transform(torch.randn(4))

        def epoch(model, optimizer):
            for n, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=8)):
                if n % 2 == 0:
                    with ddp.no_sync():
                        model(batch).sum().backward()
                else:
                    model(batch).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()

        nvres.watch()
        store, rank, _ = next(dist.rendezvous("env://"))
        for generation, where in enumerate(["data", "forward", "backward", "compiled"]):
            get_runtime().progress.begin_generation(generation)
            prefixed = dist.PrefixStore(where, store)
            dist.init_process_group("gloo", store=prefixed, rank=rank, world_size=2)
            model = ddp = nn.parallel.DistributedDataParallel(build())
            optimizer = torch.optim.SGD(ddp.parameters(), lr=0.01)
            slow = {where} if rank == 1 else set()
            if where == "compiled":
                model, slow = torch.compile(ddp, backend="eager"), {"backward"} if rank else set()
                epoch(model, optimizer)
                recorder.drain()
            epoch(model, optimizer)
            say(**{where: medians()}, steps=recorder.step, explicit=recorder.stepped_explicitly)
            del model, ddp
            torch._dynamo.reset()
            gc.collect()
            dist.destroy_process_group()
    """
    job = run(start_job, script, ranks=2)
    for section in ("data", "forward", "backward"):
        assert_blamed(job, section, section)
    assert_blamed(job, "compiled", "backward")
    assert [said["steps"] for said in job.said("steps")] == [3, 3, 3, 6] * 2
    assert not any(said["explicit"] for said in job.said("steps"))
    assert "nvres:" not in job.output


def test_fsdp_zero_and_plain_collectives_wait_and_the_mesh_gives_the_peers(start_job):
    script = """
        from torch.distributed import all_reduce
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        early = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
        nvres.watch()
        say(stage=recorder.pipeline_stage)
        init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))["dp"]
        say(stage=recorder.pipeline_stage)

        model = build()
        for module in (model[0], model[4], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for where in ("forward", "backward"):
            slow = {where} if rank == 1 else set()
            train(model, optimizer, 3)
            say(**{where: medians()})

        class Parallel(nn.Module):
            def forward(self, x):
                all_reduce(x.detach())
                return x

        slow = {"forward"} if rank == 1 else set()
        model = nn.Sequential(build(), Parallel())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(model, optimizer, 4)
        say(inside=medians())

        from torch.distributed.optim import ZeroRedundancyOptimizer

        get_runtime().progress.begin_generation(1)
        model = build()
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01), 5)
        # Its inner optimizer ends the step, so each broadcast falls in the next one.
        say(steps=recorder.step, zero=medians(skip=2))

        init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
        for group in (None, "mine"):
            nvres.init(group=group)
            nvres.step()
            nvres.step()
            say(group=recorder.drain().group)
    """
    job = run(start_job, script, ranks=2)
    assert_blamed(job, "forward", "forward")
    assert_blamed(job, "backward", "backward")
    assert_blamed(job, "inside", "forward")
    assert_blamed(job, "zero", "forward")
    assert job.said("zero")[0]["zero"]["optimizer"] < DELAY / 2
    assert [said["steps"] for said in job.said("steps")] == [5, 5]
    assert [said["stage"] for said in job.said("stage")] == ["stage 0", None, "stage 1", None]
    assert [said["group"] for said in job.said("group")] == ["stage 0", "mine", "stage 1", "mine"]
    assert "nvres:" not in job.output


def test_it_changes_no_result_and_leaves_models_as_they_were(start_job):
    script = """
        import pickle, threading
        from torch.utils.checkpoint import checkpoint

        def result():
            model = build()
            optimizer = torch.optim.Adam(model.parameters())
            train(model, optimizer, 3)
            x = torch.randn(8, 4, requires_grad=True)
            for reentrant in (True, False):
                checkpoint(model, x, use_reentrant=reentrant).sum().backward()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
            layer = nn.Linear(4, 2)
            each = torch.vmap(torch.func.grad(lambda row: layer(row).sum()))(x.detach())
            tensors = [*model.state_dict().values(), model[0].weight.grad, each, torch.rand(1)]
            return [tensor.tolist() for tensor in tensors]

        before = result()
        nvres.watch()
        nvres.watch()
        assert result() == before
        assert recorder.step == 3

        model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)
        assert b"nvres" not in pickle.dumps(model)
        forms = [copy.deepcopy(model)]
        if hasattr(torch.jit, "script"):  # Gone in torch 2.16.
            forms += [torch.jit.script(model), torch.jit.trace(model, x)]
        forms += [torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()]
        assert all(torch.equal(form(x), model(x)) for form in forms)
        try:
            model(torch.ones(3))
        except RuntimeError:
            assert recorder.open_section is None
        else:
            raise AssertionError
        side = threading.Thread(target=model, args=(x,))
        marks = recorder.completions
        side.start(), side.join()
        assert recorder.completions == marks
    """
    assert "nvres:" not in run(start_job, script).output


def test_each_step_counts_once(start_job):
    script = """
        model = build()
        first, second = (torch.optim.SGD(model.parameters(), lr=0.01) for _ in range(2))
        schedule = torch.optim.lr_scheduler.StepLR(first, 1)
        nvres.watch()

        def case(name, step):
            get_runtime().progress.begin_generation(0)
            for n in range(4):
                step(n)
            batch = recorder.drain()
            say(case=name, steps=[[step.index, step.number] for step in batch.steps])
            assert "optimizer" in steps_of(batch)[0]

        def closure():
            loss = model(torch.randn(8, 4)).square().mean()
            loss.backward()
            return loss

        class Mine(torch.optim.SGD):
            def step(self):
                super().step()

        mine, lbfgs = Mine(model.parameters()), torch.optim.LBFGS(model.parameters(), max_iter=2)
        case("scheduled", lambda n: train(model, first, 1))
        case("two optimizers", lambda n: (train(model, first, 1), train(model, second, 1)))
        case("subclass", lambda n: train(model, mine, 1))
        case("closure", lambda n: lbfgs.step(closure))
        case("replaced", lambda n: train(model, second if n else first, 2 if n == 1 else 1))
        case("numbered", lambda n: (train(model, first, 1), nvres.step(number=10 + n)))
    """
    cases = {said["case"]: said["steps"] for said in run(start_job, script).said("case")}
    assert cases.pop("numbered") == [[n, 10 + n] for n in range(4)]
    assert len(cases) == 5
    assert cases == {case: [[n, None] for n in range(4)] for case in cases}


def test_a_failing_hook_turns_itself_off_with_one_warning(start_job):
    script = """
        from nvres.torch_private import training_calls

        def broken(*args):
            raise AttributeError("torch moved it")

        training_calls.hook_data_loading = broken
        nvres.watch()
        recorder.on_training_thread = broken
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model(torch.randn(8, 4)).sum().backward()
        del recorder.on_training_thread
        train(model, optimizer, 3)
        say(sections=sorted(medians()), steps=recorder.step)
    """
    job = run(start_job, script)
    assert job.said("steps") == [{"sections": ["forward", "optimizer"], "steps": 3, "process": 0}]
    assert job.output.count("watching backward passes is off") == 1
    assert job.output.count("watching data loading is off") == 1


def test_compilation_and_the_profiler_see_no_difference(start_job):
    script = """
        import contextlib
        from torch._dynamo.utils import counters

        def exercise(section, step):
            graphs = []

            def backend(graph, inputs):
                graphs.append(len(graph.graph.nodes))
                return graph.forward

            decorated = section("decorated")(lambda x: x.cos())

            class Model(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
                    self.layers[0].register_forward_hook(lambda module, args, out: out * 2)

                def forward(self, x):
                    with section("inner"):
                        return decorated(self.layers(x))

            def broken_up(x):
                with section("around a break"), section("nested"):
                    x = x + 1
                    torch._dynamo.graph_break()
                    x = x * 2
                step(loss=x.sum())
                return x

            def loop(x):
                for _ in range(2):
                    with section("in a loop"):
                        torch._dynamo.graph_break()
                        x = whole(x).expand(8, 4)
                    step(loss=x.sum())

            def update(x):
                optimizer.zero_grad()
                plain(x).sum().backward()
                optimizer.step()

            torch._dynamo.reset()
            counters.clear()
            plain, in_place = Model(), Model()
            whole = torch.compile(Model(), backend=backend, fullgraph=True)
            in_place.compile(backend=backend, fullgraph=True)
            optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
            compiled = [torch.compile(each, backend=backend) for each in (broken_up, update, loop)]
            for n in range(3):
                with torch._dynamo.config.patch(error_on_recompile=n > 0):
                    for function in (whole, in_place, *compiled):
                        function(torch.randn(8, 4))
            return graphs, sum(counters["graph_break"].values())

        class Nothing(contextlib.nullcontext):
            def __call__(self, function):
                return function

        def no_section(name):
            return Nothing() if name == "decorated" else contextlib.nullcontext()

        from nvres.torch_private.dynamo import never_compiled

        without = exercise(no_section, never_compiled(nor_callees=True)(lambda loss: None))
        nvres.watch()
        say(without=without, watched=exercise(nvres.section, nvres.step))

        get_runtime().progress.begin_generation(1)
        model = nn.Linear(4, 1)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        with torch.profiler.profile() as profile, nvres.section("profiled"):
            train(compiled, optimizer, 3)
        names = {event.key for event in profile.key_averages()}
        say(steps=recorder.step, sections=sorted(medians()), profiled="aten::addmm" in names)
    """
    job = run(start_job, script)
    (graphs,), (rest,) = job.said("without"), job.said("steps")
    assert graphs["watched"] == graphs["without"]
    assert len(graphs["without"][0]) >= 5
    assert rest["sections"] == ["backward", "forward", "optimizer", "profiled"]
    assert rest["steps"] == 3
    assert rest["profiled"]
    assert "nvres:" not in job.output
