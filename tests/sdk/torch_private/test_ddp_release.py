from torch.nn.parallel import DistributedDataParallel

# Makes certain what is otherwise a race: gloo's thread needs the GIL just as `main` returns.
SCRIPT = """
    import sys, threading
    import torch, torch.distributed as dist
    from tests.support.jobs import say

    entered, leave = threading.Event(), threading.Event()

    def on_gloos_thread(_):
        entered.set()
        leave.wait()

    def main():
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(on_gloos_thread)
            dist.send(torch.ones(1), 1)
            entered.wait()
        else:
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        sys.setswitchinterval(600)
        leave.set()

    main()
    sys.setswitchinterval(0.005)
    say(returned=True)
"""


def test_a_warm_worker_ends_though_its_ddp_wrapper_outlives_the_group(nvres_run):
    run = nvres_run(SCRIPT, "--nproc-per-node=2")
    assert run.wait() == 0
    assert len(run.said("returned")) == 2


def test_torch_has_no_finalizer_of_its_own_that_ours_would_replace():
    assert not hasattr(DistributedDataParallel, "__del__")
