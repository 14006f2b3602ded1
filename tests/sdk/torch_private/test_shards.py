"""A DTensor says where its shard lies."""

SCRIPT = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from nvres.torch_private.shards import offsets_of
from tests.support.jobs import say

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
shard = distribute_tensor(torch.ones(3, 5), mesh, [Shard(1)])
partial = DTensor.from_local(torch.ones(3), mesh, [Partial()])
say(offsets=[offsets_of(shard), offsets_of(partial)])
dist.barrier()
"""


def test_an_uneven_shard_has_offsets_and_a_partial_sum_has_none(start_job):
    job = start_job(SCRIPT, ranks=2)
    assert job.wait() == [0, 0]
    assert [said["offsets"] for said in job.said("offsets")] == [[[0, 0], None], [[0, 3], None]]
