"""An application's own store, and a model and optimizer that outlive every restart."""

from tests.support.cli import nvres
from tests.support.scripts import stepping

SCRIPT = """
    import os, signal, sys, time, torch
    import torch.distributed as dist
    from nvres import inprocess
    from tests.support.jobs import say

    mode, me = sys.argv[1], int(os.environ["RANK"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, is_master=me == 0)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    done, wrappers = 0, []

    @inprocess.Wrapper()
    def train(handle: inprocess.CallWrapper):
        global done
        if mode == "faults" and handle.iteration == 1 and me == 1:
            time.sleep(0.2)
            raise ValueError("while its peer waits on the store")
        prefixed = dist.PrefixStore(str(handle.iteration), store)
        dist.init_process_group("gloo", store=prefixed, rank=me, world_size=2)
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        wrappers.append(ddp)
        say(stepping=handle.iteration)
        while done < 8:
            optimizer.zero_grad()
            data = torch.randn(3, 4, generator=torch.Generator().manual_seed(2 * done + me))
            dist.barrier()
            if mode == "kill" and me == 0:
                time.sleep(1000)
            loss = ddp(data).square().mean()
            if mode == "faults" and me == done % 2 and (done, handle.iteration) in [(2, 0), (5, 2)]:
                time.sleep(0.2)
                raise ValueError
            loss.backward()
            optimizer.step()
            done += 1
        return handle.iteration

    iteration = train()
    store.set(f"done{me}", "yes")
    store.wait(["done0", "done1"])
    store.set(f"seen{me}", "yes")
    if me == 0:
        store.wait(["seen1"])
    say(iteration=iteration, weights=[p.tolist() for p in model.parameters()])
"""


def test_the_store_survives_and_the_weights_equal_an_uninterrupted_runs(start_job):
    jobs = [start_job(SCRIPT, ranks=2, args=[mode]) for mode in ("calm", "faults")]
    assert [job.wait() for job in jobs] == [[0, 0], [0, 0]]
    calm, faults = (job.said("weights") for job in jobs)
    assert [facts["iteration"] for facts in calm + faults] == [0, 0, 3, 3]
    assert all(facts["weights"] == calm[0]["weights"] for facts in calm + faults)


def test_without_the_stores_host_the_job_stops_and_says_why(start_job):
    job = start_job(SCRIPT, ranks=2, args=["kill"])
    job.until(lambda: len(stepping(job, 0)) == 2)
    assert "hosts the application's store" in nvres("restart", "--yes", "--exclude-rank", "0")[2]
    job.ranks[0].signal(9)
    assert job.wait() == [-9, 1]
    assert "the application's store is gone with rank 0" in job.ranks[1].output
