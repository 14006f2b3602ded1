"""From `nvres.watch()` in a real DDP job to `nvres status --json`."""

import json

import pytest

from nvres_tui.cli import main

SCRIPT = """
    import pathlib, time
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, IterableDataset
    import nvres

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    loader_is_slow = pathlib.Path("loader-is-slow").exists

    class Data(IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.06 * (rank == 1 and loader_is_slow()))
                yield torch.randn(16)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(16, 1)

        def forward(self, batch):
            time.sleep(0.04)
            hidden = self.first(batch)
            delay = 0.04 * (rank == 2 and not loader_is_slow())
            hidden.register_hook(lambda _: time.sleep(0.04 + delay))
            return self.second(hidden)

    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    nvres.watch()
    for batch in DataLoader(Data()):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_delay_in_backward_and_then_a_slow_loader_each_name_their_rank(start_job, capsys):
    job = start_job(SCRIPT)
    ever = set()

    def status_naming(*wanted):
        with pytest.raises(SystemExit) as exited:
            main(["status", "--json"])
        printed = capsys.readouterr().out
        if exited.value.code:
            return None
        status = json.loads(printed)
        # A busy machine slows the whole job, or all ranks in turn, and that is rightly found too.
        status["findings"] = [finding for finding in status["findings"] if finding["ranks"]]
        found = {(finding["kind"], *finding["ranks"]) for finding in status["findings"]}
        ever.update(found)
        return status if found == {wanted} else None

    status = job.until(lambda: status_naming("slow_rank", 2))
    (finding,) = status["findings"]
    assert finding["section"] == "backward" and 0 < finding["cost"] < 0.5
    assert min(status["ranks"], key=lambda rank: rank["score"])["rank"] == 2

    (job.folder / "loader-is-slow").touch()
    status = job.until(lambda: status_naming("slow_input", 1))
    assert status["findings"][0]["section"] == "data"
    assert ever == {("slow_rank", 2), ("slow_input", 1)}
