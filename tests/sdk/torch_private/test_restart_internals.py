"""What restarts assume of torch's private parts."""

import inspect


def test_group_creation_is_patched_where_torch_looks():
    from torch.distributed import distributed_c10d as c10d

    assert "store" in inspect.signature(c10d._new_process_group_helper).parameters
    assert {"rendezvous", "_new_process_group_helper"} <= set(
        inspect.unwrap(c10d.init_process_group).__code__.co_names
    )


def test_counts_cuts_and_teardown_on_real_groups(start_job):
    job = start_job(
        """
        import threading, time, torch, torch.distributed.tensor
        import torch.distributed as dist
        from torch.distributed import distributed_c10d as c10d
        from nvres.torch_private import gloo, group_restart, groups
        from tests.support.jobs import say

        unused = any(gloo._loops())
        gloo.mark_this_thread()  # Torch 2.8 does not name its loop.
        dist.init_process_group("gloo")
        dist.new_group([0, 1])
        before = groups.collective_counts()
        dist.all_reduce(torch.ones(1))
        counted = {name: count - before[name] for name, count in groups.collective_counts().items()}
        served = groups.default_store_address()
        dist.barrier()
        threading.Timer(0.5, gloo.cut_connections).start()
        try:
            dist.recv(torch.ones(1), src=1 - dist.get_rank())
        except RuntimeError:
            group_restart.forget_groups()
            left = [name for name, value in vars(c10d._world).items() if value]
            say(unused=unused, counted=counted, host=served[0], left=left)
            assert group_restart.is_possible()
        """,
        ranks=2,
    )
    assert job.wait() == [0, 0]
    expected = {"unused": False, "counted": {"0": 1, "1": 0}, "host": "127.0.0.1", "left": []}
    assert job.said("counted") == [expected | {"process": rank} for rank in (0, 1)]
