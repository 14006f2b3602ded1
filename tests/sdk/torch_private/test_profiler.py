"""Torch's profiler can be run in parts, and stopped while a scope or a collective is open."""

SCRIPT = """
import ctypes, json, torch, torch.distributed as dist
from pathlib import Path
from torch.profiler import profile, record_function
from nvres.torch_private import profiler
from tests.support.jobs import say
from tests.support.waiting import until

ctypes.CDLL(None).mallopt(-3, 16384)  # M_MMAP_THRESHOLD: a write to freed events then crashes.
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    until(Path("stopped").exists)
    dist.all_reduce(torch.ones(2))
else:
    assert not profiler.is_script_profiling()
    profiler.Session(on_gpu=False, has_graphs=False).stop()
    session = profiler.Session(on_gpu=False, has_graphs=False)
    torch.ones(1).cos()
    session.start()
    with record_function("open"):
        work = dist.all_reduce(torch.ones(2, requires_grad=True).sin().detach(), async_op=True)
        session.stop()("trace.json")
        (own := profile()).start()
    own.stop()
    Path("stopped").touch()
    work.wait()
    trace = json.loads(Path("trace.json").read_text())
    say(names=[e["name"] for e in trace["traceEvents"] if e.get("cat") == "cpu_op"])
dist.barrier()
"""


def test_it_records_operators_and_nothing_that_may_outlive_it(start_job):
    job = start_job(SCRIPT, ranks=2)
    assert job.wait() == [0, 0]
    [said] = job.said("names")
    assert {"aten::sin", "c10d::allreduce_"} <= set(said["names"])
    assert "aten::cos" not in said["names"]
