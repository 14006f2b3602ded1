"""These fail when torch changes its flight recorder, or the inside of a DataLoader."""

import multiprocessing
import sys
import threading

from torch.utils.data import DataLoader

from nvres.torch_private import loaders
from tests.support.waiting import until


def test_the_recorder_has_an_unfinished_collective_with_its_line_and_transfers_are_counted(
    start_job,
):
    script = """
        import sys, msgspec, nvres, torch, torch.distributed as dist
        from nvres.torch_private import flight_recorder
        from tests.support.jobs import idle, say

        nvres.watch()
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(5))
        if dist.get_rank() == 0:
            dist.send(torch.ones(2), 1)
            work, line = dist.all_reduce(torch.ones(3, 4), async_op=True), sys._getframe().f_lineno
            recording = flight_recorder.read(flight_recorder.current_groups(), 0)
            say(recording=msgspec.to_builtins(recording), line=line)
        else:
            dist.recv(torch.ones(2), 0)
        idle()
    """
    job = start_job(script, ranks=2)
    [said] = job.until(lambda: job.said("recording"))
    last, [sent] = said["recording"]["operations"][-1], said["recording"]["transfers"]
    assert (last["name"], last["sizes"], last["dtype"]) == ("all_reduce", [[3, 4]], "Float")
    assert (last.get("state", "unfinished"), last["location"]["line"]) == (
        "unfinished",
        said["line"],
    )
    assert (sent["name"], sent["peer"], sent["number"]) == ("send", 1, 1)


class Samples(list):
    may_go_on = multiprocessing.get_context("fork").Event()

    def __getitem__(self, index):
        if index == 3:
            self.may_go_on.wait()
        return index


def test_a_loader_tells_how_many_batches_it_gave_and_which_worker_it_waits_for():
    batches = iter(DataLoader(Samples(range(6)), num_workers=2, multiprocessing_context="fork"))
    for _ in range(3):
        next(batches)
    thread = threading.Thread(target=list, args=[batches])
    thread.start()
    try:
        number, pid = until(lambda: loaders.awaited_worker(sys._current_frames()[thread.ident]))
        assert (number, loaders.batches_given(batches)) == (1, 3)
        assert pid in [child.pid for child in multiprocessing.active_children()]
    finally:
        Samples.may_go_on.set()
        thread.join()
