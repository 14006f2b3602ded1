"""Small jobs whose numbers go wrong, or only seem to. Each case is a function of this module.

As a script it runs the cases that it is given, each as a generation of its own, and says what each
rank would have sent. `findings` then puts that before the detectors.
"""

import atexit
import copy
import gc
import math
import os
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import msgspec

from nvres.wire.numerics import BadNumbers, Checksums
from nvres_collector.analysis.detectors import bad_numbers, diverged
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.measurements import Measurements
from nvres_collector.control.status import ProcessStatus
from tests.support.jobs import say

SCRIPT = Path(__file__)
FAULT = 9
"""The step at which things go wrong."""


def process(rank, *symptoms, out="done", pulse=None, reachable=True):
    known = (rank, rank, "host", 1, out, "", reachable, 0, pulse, 0, None, (), None)
    return ProcessStatus(*known, symptoms=symptoms)


def detect(processes, generation=0, previous=()):
    evidence = Evidence(
        Measurements(JobLayout()), {}, tuple(processes), previous=previous, generation=generation
    )
    return [*bad_numbers.detect(evidence), *diverged.detect(evidence)]


def findings(job, case):
    said = [facts for facts in job.said("case") if facts["case"] == case]
    assert len(said) == len(job.ranks)
    sent = (msgspec.convert(facts["sent"], list[BadNumbers | Checksums]) for facts in said)
    return detect((process(rank, *each) for rank, each in enumerate(sent)), said[0]["generation"])


def source_of(finding):
    """The text of the line that it names."""
    if finding.location is None:
        return None
    return Path(finding.location.file).read_text().split("\n")[finding.location.line - 1].strip()


def network():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))

        def forward(self, inputs, mask=None):
            return self.body(inputs if mask is None else inputs + mask.exp())

        def loss(self, inputs):
            return self(inputs).square().mean()

    return Network().to(DEVICE)


def replica(**options):
    model = WRAP(network(), **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


def batch():
    return torch.randn(4, 4).to(DEVICE)


def steps(optimizer, count=24):
    for step in range(count):
        optimizer.zero_grad()
        yield step
        optimizer.step()


def strikes(step, rank):
    return step == FAULT and rank == RANK


def learn(model):
    model(batch()).square().mean().backward()


# Replicas that part.


def bypass():
    model, optimizer = replica()
    for _ in steps(optimizer):
        model.module.loss(batch()).backward()


def bypass_compiled():
    model, optimizer = replica()
    compiled = torch.compile(model.module, backend="eager")
    for _ in steps(optimizer):
        compiled(batch()).sum().backward()


def endless_no_sync():
    model, optimizer = replica()
    for _ in steps(optimizer, 72):
        with model.no_sync():
            learn(model)


def lone_load():
    model, optimizer = replica()
    if RANK == 0:
        model.module.load_state_dict(network().state_dict())
    for _ in steps(optimizer):
        learn(model)


def late_load():
    model, optimizer = replica()
    model.load_state_dict(model.state_dict())
    for step in steps(optimizer):
        if strikes(step, 2):
            model.module.body[0].load_state_dict(nn.Linear(4, 8).state_dict())
        learn(model)


def skipped_step():
    model, optimizer = replica()
    for step in range(24):
        optimizer.zero_grad()
        learn(model)
        if not strikes(step, 1):
            optimizer.step()


def lone_stepper():
    model, optimizer = replica()
    for _ in range(24):
        optimizer.zero_grad()
        learn(model)
        if RANK == 0:
            optimizer.step()


def other_rate():
    model, optimizer = replica()
    for step in steps(optimizer):
        learn(model)
        if strikes(step, 2):
            optimizer.param_groups[0]["lr"] = 0.005


def lone_clip():
    model, optimizer = replica()
    for _ in steps(optimizer):
        learn(model)
        if RANK == 1:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)


def flipped_bit():
    model, optimizer = replica()
    for step in steps(optimizer):
        learn(model)
        if strikes(step, 2):
            model.module.body[2].weight.data.view(torch.int32)[3, 3] ^= 1 << 8


def changed_shard():
    model, optimizer = hybrid()
    for step in steps(optimizer):
        learn(model)
        if strikes(step, 3):
            model.body[0].weight.data.to_local().add_(0.1)


def hybrid():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(0)
    model = fully_shard(network(), mesh=mesh)
    torch.manual_seed(RANK)
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


# Numbers that go bad.


def bad_input():
    model, optimizer = replica()
    for step in steps(optimizer, 12):
        for micro in range(2):
            inputs = batch() * (math.nan if strikes(step, 1) and micro else 1)
            with nullcontext() if micro else model.no_sync():
                outputs = model(inputs)
                outputs.square().mean().backward()


def bad_loss():
    model, optimizer = replica()
    mask = torch.full((4,), -math.inf).to(DEVICE)
    for step in steps(optimizer, 12):
        for micro in range(2):
            count = 0 if strikes(step, 1) and not micro else 4
            with nullcontext() if micro else model.no_sync():
                (model(batch(), mask=mask).square().sum() / count).backward()


def bad_gradient():
    model, optimizer = replica(gradient_as_bucket_view=True)
    for step in steps(optimizer, 12):
        loss = (model(batch()) * (not strikes(step, 1))).square().sum().sqrt()
        loss.backward()


def bad_last_step():
    model, optimizer = replica()
    for step in steps(optimizer, FAULT + 1):
        (model(batch()).sum() * (math.nan if strikes(step, 1) else 1)).backward()


def bad_weight():
    model, optimizer = replica()
    for step in steps(optimizer, 12):
        if strikes(step, 1):
            model.module.body[0].weight.data[0, 0] = math.nan
        learn(model)


def bad_everywhere():
    model, optimizer = replica()
    for step in steps(optimizer, 12):
        (model(batch()).sum() * (math.nan if step == FAULT else 1)).backward()


def bad_after_a_skip():
    model, optimizer = replica()
    for step in range(12):
        optimizer.zero_grad(set_to_none=False)
        is_bad = (step, RANK) in ((FAULT - 1, 0), (FAULT, 1))
        (model(batch()).sum() * (math.nan if is_bad else 1)).backward()
        if step != FAULT - 1:
            optimizer.step()


def bad_without_ddp():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in steps(optimizer, 12):
        (model(batch()) * (not strikes(step, 1))).square().sum().sqrt().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)


def bad_under_fsdp():
    model, optimizer = hybrid()
    for step in steps(optimizer, 12):
        (model(batch()).sum() * (math.nan if strikes(step, 1) else 1)).backward()


def bad_first_stage():
    model = nn.Linear(4, 4)
    for step in steps(torch.optim.SGD(model.parameters(), lr=0.05), 12):
        inputs = batch() * (math.nan if strikes(step, 0) else 1)
        if RANK > 0:
            dist.recv(inputs, RANK - 1)
        outputs, gradient = model(inputs.requires_grad_()), batch()
        if dist.get_world_size() - 1 > RANK:
            dist.send(outputs.detach(), RANK + 1)
            dist.recv(gradient, RANK + 1)
            outputs.backward(gradient)
        else:
            outputs.square().mean().backward()
        if RANK > 0:
            dist.send(inputs.grad, RANK - 1)


def bad_row():
    """Every rank has it, and one looks it up first."""
    model = WRAP(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 1)))
    for step in steps(torch.optim.SGD(model.parameters(), lr=0.05), 12):
        model.module[0].weight.data[3] = math.nan
        model(torch.tensor([3 * strikes(step, 1)])).sum().backward()


# Healthy jobs.


def accumulation_and_lone_evaluation():
    model, _ = replica()
    first, *rest = model.parameters()
    optimizers = torch.optim.SGD([first], lr=0.05), torch.optim.Adam(rest)
    for step in steps(optimizers[0]):
        for _ in range(RANK):
            with model.no_sync():
                learn(model)
        learn(model)
        optimizers[1].step()
        optimizers[1].zero_grad()
        if strikes(step, 0):
            kept = copy.deepcopy(model.state_dict())
            model.module.load_state_dict(network().state_dict())
            model(batch())
            model.load_state_dict(kept)


def scaler_overflows():
    model, optimizer = replica()
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, growth_factor=4.0)
    for step in range(24):
        optimizer.zero_grad()
        loss = model(batch()).sum() * (1e38 if step % 5 == 3 and RANK == 1 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def noticed_nan():
    model, optimizer = replica()
    for step in range(24):
        optimizer.zero_grad()
        (model(batch()).sum() * (math.nan if step % 3 == RANK else 1)).backward()
        if step % 2:
            for parameter in model.parameters():
                parameter.grad.nan_to_num_()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()


def own_state():
    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    inner._ddp_params_and_buffers_to_ignore = ["2.weight", "2.bias", "1.running_mean"]
    model = WRAP(inner)
    for _ in steps(torch.optim.SGD(model.parameters(), lr=0.05)):
        learn(model)


def own_models():
    model = network()
    for _ in steps(torch.optim.SGD(model.parameters(), lr=0.05)):
        learn(model)


def two_groups():
    model, optimizer = replica(process_group=dist.new_subgroups(2)[0])
    for _ in steps(optimizer):
        learn(model)


def local_sgd_by_hand():
    model, optimizer = replica()
    for step in steps(optimizer, 80):
        with model.no_sync():
            learn(model)
        if step == 50:
            for parameter in model.parameters():
                dist.all_reduce(parameter.data.div_(dist.get_world_size()))


def post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

    model, optimizer = replica()
    state = local.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
    model.register_comm_hook(state, local.post_localSGD_hook)
    for _ in steps(optimizer, 80):
        learn(model)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, _ = replica()
    for _ in steps(ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), 16):
        learn(model)


def uneven_join():
    model, optimizer = replica()
    for _ in range(2):
        with model.join():
            for _ in steps(optimizer, 6 + 2 * RANK):
                learn(model)


def sharpness_aware():
    model, optimizer = replica()
    for _ in steps(optimizer, 16):
        with model.no_sync():
            learn(model)
        kept = [each.data for each in model.parameters()]
        for each in model.parameters():
            each.data = each.data + 0.05 * each.grad
        optimizer.zero_grad()
        learn(model)
        for each, data in zip(model.parameters(), kept, strict=True):
            each.data = data


def hybrid_sharding():
    model, optimizer = hybrid()
    for _ in steps(optimizer, 12):
        learn(model)


def model_is_freed():
    model, optimizer = replica()
    for _ in steps(optimizer, 5):
        learn(model)
    model(batch())
    weight = model.module.body[0].weight
    assert not weakref.getweakrefs(weight)
    references = list(map(weakref.ref, (model, optimizer, weight)))
    del model, optimizer, weight
    gc.collect()
    assert [each() for each in references] == [None] * 3


def run(cases, wait=lambda: None):
    import nvres
    from nvres.rank.runtime import get_runtime

    runtime, sent = get_runtime(), {}
    runtime.start_monitoring = lambda: True
    runtime.post = runtime.offer = lambda message: sent.update({type(message): message})
    with patch.object(atexit, "register") as register:
        nvres.watch()
    at_exit = register.call_args.args[0]
    for generation, case in enumerate(cases, 1):
        runtime.progress.begin_generation(generation)
        torch.manual_seed(RANK)
        sent.clear()
        globals()[case]()
        wait()
        at_exit()
        say(case=case, generation=generation, sent=msgspec.to_builtins(list(sent.values())))
    dist.barrier()


if __name__ == "__main__":
    import torch
    import torch.distributed as dist
    from torch import nn

    torch.set_num_threads(1)
    RANK = int(os.environ["RANK"])
    if sys.argv[1] == "--device":
        from tests.gpu import device

        def WRAP(*args, **options):
            return device.running_ahead(nn.parallel.DistributedDataParallel(*args, **options))

        DEVICE = device.own_device()
        dist.init_process_group(device.BACKEND)
        run(sys.argv[2:], device.gpu.synchronize)
    else:
        DEVICE, WRAP = "cpu", nn.parallel.DistributedDataParallel
        dist.init_process_group("gloo")
        run(sys.argv[1:])
