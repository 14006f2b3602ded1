"""--keep-progress where a survivor's stream is stuck behind a collective with a dead peer."""

from tests.support.cli import final_status

SCRIPT = """
import os, signal, sys, torch, torch.distributed as dist
from torch.utils._pytree import tree_map_only
from nvres.rank.runtime import get_runtime
from nvres.training.keeping.keeper import Keeper
from nvres.training.peers import Peers
from tests.gpu import job
from tests.gpu.device import BACKEND, own_device, running_ahead, work_for
from tests.gpu.scenarios import digest
from tests.support.jobs import say

class Trainer:
    positions = list

    def follows(self, loader):
        return False

    def note(self):
        def write(folder):
            state = model.state_dict(), optimizer.state_dict()
            torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, state), folder / "state")

        return write

device, runtime, first = own_device(), get_runtime(), 0
dist.init_process_group(BACKEND)
model, optimizer = job.build(device, fused=False)
parallel = running_ahead(torch.nn.parallel.DistributedDataParallel(model))
torch.manual_seed(dist.get_rank())
keeper = Keeper.for_training(".", model, Peers(runtime.interrupt, device=device), runtime)
with keeper.guarding(model, Trainer()):
    if found := keeper.found:
        weights, moments = torch.load(found.path / "state")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        keeper.restore(parallel)
        first = found.step
    say(first=first)
    for step in range(first, 8):
        if (step, dist.get_rank(), runtime.generation, sys.argv[1]) == (5, 1, 0, "kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        work_for(0.02)
        noise = torch.rand(4, 8, device=device)
        parallel(noise + torch.randn(4, 8).to(device)).square().mean().backward()
        keeper.before_update()
        optimizer.step()
        optimizer.zero_grad()
        keeper.after_step(step + 1)
say(weights=digest(model.parameters()))
dist.destroy_process_group()
"""


def test_a_survivor_keeps_the_step_that_its_device_has_completed(nvres_run):
    flags = ("--nproc-per-node=2", "--max-restarts=1")
    plain = nvres_run(SCRIPT, *flags, args=["none"])
    assert plain.wait() == 0
    final_status(plain)
    run = nvres_run(SCRIPT, *flags, args=["kill"])
    assert run.wait() == 0
    assert [each["first"] for each in run.said("first")] == [0, 0, 5, 5]
    assert run.said("weights") == plain.said("weights")
