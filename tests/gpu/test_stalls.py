"""A CPU that waits for its device does not stall, and one that leaves it idle does."""

from tests.support.cli import status

SCRIPT = """
    import time
    import torch.distributed as dist
    from tests.gpu.paced_job import BURST, SLOW_RANK, run

    def log():
        time.sleep(1)

    def steps(losses):
        for step, loss in enumerate(losses, 1):
            if step % BURST == 0:
                loss.item()
            if step % (2 * BURST) == 0 and dist.get_rank() == SLOW_RANK:
                log()

    run(steps, seconds=0.1)
"""


def test_only_the_rank_whose_device_stands_idle_is_named(start_job):
    job = start_job(SCRIPT, 2)
    [found] = job.until(lambda: [f for f in status().get("findings", ()) if f["kind"] == "stall"])
    assert (found["ranks"], found["location"]["function"]) == ([1], "log")
