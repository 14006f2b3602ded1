import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvres.wire.discovery import home
from nvres.wire.failover import Claim, Heartbeat, StoreError
from nvres.wire.shared_stores import FolderStore


@pytest.fixture
def store():
    (store := FolderStore("key")).set_up()
    Claim(1).make(store)
    return store


def test_of_many_who_claim_at_once_one_wins(store):
    with ThreadPoolExecutor(8) as threads:
        for number in range(2, 30):
            claims = [Claim(number, f"host{host}:1") for host in range(8)]
            wins = list(threads.map(lambda claim: claim.make(FolderStore("key")), claims))
            assert wins.count(True) == 1 and Claim.newest(store) == claims[wins.index(True)]


def test_a_deleted_store_fails_and_does_not_come_back_without_its_claims(store):
    shutil.rmtree(home() / "jobs")
    for attempt in (lambda: Heartbeat(0).write(store, 1), lambda: Claim(2).make(store)):
        with pytest.raises(StoreError):
            attempt()
    with pytest.raises(StoreError):
        Claim.newest(store)
