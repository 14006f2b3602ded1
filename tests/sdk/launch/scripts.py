"""Training scripts that a test steers by making files: `raise1`, `hang2`, `finish`."""

_COMMON = """
import os, random, sys, time
from pathlib import Path
import numpy, torch, torch.distributed as dist
from tests.support.jobs import say

BORN_WITH = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_RANK")]

def asked(what):
    path = Path(f"{what}{dist.get_rank()}")
    return path.exists() and not path.unlink()

def train(generation, store=None):
    drawn = {"torch": torch.rand(1, dtype=torch.double).item(), "numpy": numpy.random.rand()}
    if store:
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group("gloo", store=dist.PrefixStore(str(generation), store), **place)
    else:
        dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(10**9):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        finish = torch.tensor(int(Path("finish").exists()))
        dist.all_reduce(finish)
        if step == 0:
            say(
                generation=generation, rank=dist.get_rank(), size=dist.get_world_size(),
                pid=os.getpid(), port=os.environ["MASTER_PORT"], born_with=BORN_WITH,
                random=drawn | {"python": random.random()},
            )
        if finish:
            return dist.destroy_process_group()
        if asked("raise"):
            raise ValueError("asked")
        time.sleep(600 if asked("hang") else 0.1)
"""
PLAIN = _COMMON + 'train(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))\n'
WRAPPED = (
    _COMMON
    + """
from nvres.inprocess import CallWrapper, Wrapper

store = None
if "--own-store" in sys.argv:
    port, first = int(os.environ["MASTER_PORT"]), os.environ["RANK"] == "0"
    store = dist.TCPStore(os.environ["MASTER_ADDR"], port, is_master=first)

@Wrapper(soft_timeout=6, hard_timeout=7, termination_grace_time=1)
def main(call: CallWrapper):
    train(call.iteration, store)

main()
"""
)


def stepped(runs, generation, size):
    """What the ranks said, in order, once all of that generation have finished a step."""
    runs = runs if isinstance(runs, list) else [runs]

    def ranks():
        said = [facts for run in runs for facts in run.said("pid")]
        found = [facts for facts in said if facts["generation"] == generation]
        return len(found) >= size and sorted(found, key=lambda facts: facts["rank"])

    found = runs[0].until(ranks)
    assert [(facts["rank"], facts["size"]) for facts in found] == [(n, size) for n in range(size)]
    return found
