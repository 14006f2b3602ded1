import sys
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from nvres.rank.progress import in_collective
from nvres.training.snapshots.exchange import Exchange
from nvres.training.snapshots.schedule import Row
from nvres.wire.background import BackgroundCall
from tests.support.waiting import until


def test_a_rank_that_awaits_its_peers_rows_is_seen_to_wait_for_them(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, row = dist.HashStore(), Row(*range(len(Row._fields)))
    with ThreadPoolExecutor(2) as threads:
        early, late = threads.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2), range(2))
    exchange = Exchange(row, early)
    waiting = BackgroundCall(lambda: exchange.rows(patience=100), "rank")
    until(lambda: in_collective(sys._current_frames().get(waiting.thread.ident)))
    assert Exchange(row, late).rows(patience=100) == waiting.result() == [row, row]
