"""The training script. It imports no nvres, and is given `Plain` or `Resume` to loop with."""

import copy
import hashlib
import itertools
import random
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.sdk.training.differential.data import BATCH, BATCHES, WIDTH, loader_for
from tests.sdk.training.differential.plans import STEPS


class Plain:
    """The loops that a script without nvres has."""

    def __init__(self, sets_epoch):
        self.sets_epoch, self.step, self.epoch = sets_epoch, 0, 0

    def steps(self, total):
        while self.step < total:
            self.step += 1
            yield self.step - 1

    def epochs(self, total):
        for self.epoch in range(total):
            yield self.epoch

    def batches(self, loader, total=None):
        for epoch in itertools.count() if total else [self.epoch]:
            if self.sets_epoch:
                loader.sampler.set_epoch(epoch)
            for batch in loader:
                self.step += 1
                yield self.step - 1, batch
                if self.step == total:
                    return


class Model(nn.Module):
    def __init__(self, idioms):
        super().__init__()
        self.idioms, self.calls = idioms, 0
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        has_norm = "batch_norm" in idioms or "frozen_norm" in idioms
        self.norm = nn.BatchNorm1d(WIDTH) if has_norm else nn.Identity()
        self.dropout = nn.Dropout(0.3 * ("dropout" in idioms))
        self.register_buffer("queue", torch.zeros(3, WIDTH))
        self.register_buffer("place", torch.zeros((), dtype=torch.int64))
        self.register_buffer("trace", None, persistent=False)

    def forward(self, inputs):
        hidden = self.dropout(self.norm(self.first(inputs)).tanh())
        if "counter" in self.idioms:
            hidden = hidden * (1 + 1 / (1 + self.calls))
        trace = 0 if self.trace is None else self.trace
        output = self.last(hidden + self.queue.mean(0) + trace)
        if "queue" in self.idioms and self.training:
            self.queue[int(self.place)] = hidden.detach().mean(0)
            self.place.data.add_(1).remainder_(3)
        if "counter" in self.idioms or "hidden_buffer" in self.idioms:
            self.calls += 1
        if "hidden_buffer" in self.idioms and self.calls > 4:
            self.trace = 0.5 * trace + hidden.detach().mean(0)
        return output


class Average:
    """A moving average that is no module."""

    def __init__(self, model):
        self.values = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = list(state["values"])


class Script:
    def __init__(self, plan, rank, size):
        self.plan, self.idioms, self.rank = plan, plan.idioms, rank
        idioms, model = plan.idioms, Model(plan.idioms)
        self.model, self.loader = model, loader_for(plan, rank, size)
        self.optimizer = self.scaler = self.schedule = None
        self.adds_group = "added_group" in idioms and not {"schedule", "scaler"} & set(idioms)
        self.adds_group &= plan.zeroing != "never" and plan.optimizer != "by_hand"
        workers = {"num_workers": 1, "persistent_workers": True} if plan.persistent else {}
        self.validation = torch.utils.data.DataLoader(torch.ones(4, WIDTH), 2, **workers)
        if plan.optimizer != "by_hand":
            kind = torch.optim.AdamW if plan.optimizer == "adam" else torch.optim.SGD
            momentum = {} if plan.optimizer == "adam" else {"momentum": 0.9}
            late = list(model.first.parameters()) if self.adds_group else []
            first = [each for each in model.parameters() if all(each is not p for p in late)]
            self.optimizer = kind(first, lr=0.02, **momentum)
            if "scaler" in idioms and plan.zeroing != "never":
                self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
            if "schedule" in idioms:
                self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.8)
        self.teacher = copy.deepcopy(model.last) if "teacher" in idioms else None
        self.average = copy.deepcopy(model.last) if "average" in idioms else None
        self.by_hand = Average(model) if "average_by_hand" in idioms else None
        self.generator = np.random.default_rng(rank) if "own_generator" in idioms else None
        self.critic = nn.Linear(WIDTH, 1) if "critic" in idioms else None
        self.critics = self.critic and torch.optim.Adam(self.critic.parameters())

    def train(self, make_resume, note):
        plan = self.plan
        # With `find_unused_parameters`, DDP sums in one order from the first step on.
        self.parallel = DistributedDataParallel(
            self.model,
            broadcast_buffers="queue" not in self.idioms and "hidden_buffer" not in self.idioms,
            gradient_as_bucket_view="bucket_view" in self.idioms,
            find_unused_parameters=dist.get_world_size() > 2,
        )
        names = "optimizer scaler schedule teacher average by_hand generator critic critics"
        resume = make_resume(model=self.parallel, **{n: getattr(self, n) for n in names.split()})
        if not plan.is_seeded_alike:
            seed(plan.seed + 1 + self.rank)
        for step, batch in getattr(self, f"loop_of_{plan.loop}")(resume):
            note(step, digest([batch]))
            self.step(step, batch)
        kept = [self.model, self.teacher, self.average, self.critic]
        tensors = [t for each in kept if each for t in (*each.parameters(), *each.buffers())]
        numbers = torch.tensor([random.random(), np.random.rand(), torch.rand(())])
        return digest([*tensors, *(self.by_hand.values if self.by_hand else ()), numbers])

    def loop_of_steps(self, resume, total=STEPS):
        for step in resume.steps(total):
            yield step, torch.randn(BATCH, WIDTH) + self.rank

    def loop_of_phases(self, resume):
        for step, batch in self.loop_of_steps(resume, 99 if "break" in self.idioms else 6):
            yield step, batch
            if step == 5 and "break" in self.idioms:
                break
        self.model.last.bias.data.mul_(0.5).add_(0.1)
        torch.rand(3)
        yield from resume.batches(self.loader, STEPS)

    def loop_of_batches(self, resume):
        return resume.batches(self.loader, STEPS)

    def loop_of_epochs(self, resume):
        for epoch in resume.epochs(STEPS // BATCHES):
            shift = random.random()
            if self.plan.data == "script_sets_epoch":
                self.loader.sampler.set_epoch(10 + 2 * epoch)
            if "decay_by_hand" in self.idioms and self.optimizer:
                self.optimizer.param_groups[0]["lr"] *= 0.7
            for step, batch in resume.batches(self.loader):
                yield step, batch + shift
                if step % 3 == 2 and "break" in self.idioms:
                    break
            if "evaluation" in self.idioms:
                self.evaluate()
            if "samples_on_rank_0" in self.idioms and self.rank == 0:
                torch.randn(5)

    def step(self, step, batch):
        plan = self.plan
        begins, updates = step % plan.passes == 0, (step + 1) % plan.passes == 0
        self.before_forward(step)
        if begins and plan.zeroing.startswith("before"):
            self.model.zero_grad(set_to_none=plan.zeroing == "before")
        with self.parallel.no_sync() if plan.no_sync and not updates else nullcontext():
            loss = self.loss(batch)
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        if not updates:
            return
        self.update()
        if plan.zeroing == "after":
            self.model.zero_grad()
        if plan.zeroing == "after_by_data":
            for parameter in self.model.parameters():
                parameter.grad.data.zero_()
        self.after_update(step)

    def before_forward(self, step):
        if self.teacher:
            self.teacher.weight.data.lerp_(self.model.last.weight.data, 0.1)
        if "clamp_by_numpy" in self.idioms:
            self.model.first.weight.detach().numpy()[-1, -1] *= 0.9
        if "reset_momentum" in self.idioms and self.optimizer and step == 8:
            for state in filter(None, self.optimizer.state.values()):
                state.get("exp_avg", state.get("momentum_buffer")).data.zero_()
        if self.adds_group and step == 6:
            self.optimizer.add_param_group({"params": self.model.first.parameters(), "lr": 0.01})
        if "frozen_norm" in self.idioms and step == 5:
            self.model.norm.eval()

    def loss(self, batch):
        if "mixup" in self.idioms:
            batch = batch.lerp(batch.flip(0), random.random() * np.random.beta(1, 1))
        if self.generator:
            batch = batch + self.generator.random()
        if self.critic:
            self.critics.zero_grad()
            self.critic(batch).square().mean().backward()
            for parameter in self.critic.parameters():
                dist.all_reduce(parameter.grad)
            self.critics.step()
        output = self.parallel(batch)
        target = self.teacher(batch).detach() if self.teacher else batch.cos()
        return (output - target).square().mean() + (
            self.critic(output).mean() if self.critic else 0
        )

    def update(self):
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.optimizer:
            self.optimizer.step()
        else:
            for parameter in self.model.parameters():
                parameter.data.sub_(parameter.grad, alpha=0.02)

    def after_update(self, step):
        if self.schedule:
            self.schedule.step()
        if self.average:
            self.average.weight.data.lerp_(self.model.last.weight.data, 0.2)
        if self.by_hand:
            for value, parameter in zip(self.by_hand.values, self.model.parameters(), strict=True):
                value.lerp_(parameter.data, 0.2)
        if "noise_after_update" in self.idioms:
            torch.randn(2)
        if "evaluation" in self.idioms and step % 3 == 2:
            self.evaluate()
        if "samples_on_rank_0" in self.idioms and self.rank == 0 and step % 3 == 2:
            torch.randn(5)

    @torch.no_grad()
    def evaluate(self):
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        for batch in self.validation:
            dist.all_reduce(self.parallel(batch).sum())
        for module, mode in modes.items():
            module.training = mode


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:12]
