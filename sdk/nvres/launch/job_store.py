"""Chooses the store with which a job's collector can move, and finds a running job in the home."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

from nvres.wire import discovery, shared_stores
from nvres.wire.address import Address
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.failover import HEARTBEAT_SECONDS, Claim, Heartbeat, StoreSpec
from nvres.wire.keys import job_keys
from nvres.wire.shared_stores import EtcdStore, open_store

StoreKind = Literal["home", "etcd"]
_STORE_SECONDS = 10.0
_RECENT_SECONDS = 120.0
"""A job whose last heartbeat is older is not waited for. This allows for clocks that are off."""
_SECONDS_TO_MOVE = 6.0


def kind_for(config: LaunchConfig) -> StoreKind:
    return "etcd" if config.rdzv_backend in ("etcd", "etcd-v2") else "home"


def spec_for(config: LaunchConfig, job_key: str) -> StoreSpec:
    if kind_for(config) == "home":
        return StoreSpec("home", job_key)
    given = config.rdzv_configs
    endpoint = Address(*parse_rendezvous_endpoint(config.rdzv_endpoint, default_port=2379))
    # torchelastic's two back ends have different names for these.
    cert = given.get("ssl_cert") or given.get("cert"), given.get("ssl_cert_key") or given.get("key")
    authority = given.get("ca_cert") or given.get("cacert")
    url = f"{given.get('protocol', 'http').strip().lower()}://{endpoint}"
    spec = StoreSpec("etcd", job_key, (url,), tuple(filter(None, cert)), authority)
    with suppress(NvresError):  # The member at the endpoint may be on the node that is lost.
        return StoreSpec(
            "etcd", job_key, EtcdStore(spec, job_keys()).members(), spec.cert, authority
        )
    return spec


def why_unusable(spec: StoreSpec, *, set_up: bool = False) -> str:
    """Empty if this node sees the store. The first node sets it up."""

    def check() -> None:
        store = open_store(spec, job_keys())
        if set_up:
            store.set_up()
            Claim(1).make(store)
        Claim.newest(store)

    try:
        BackgroundCall(check, str(spec)).result(_STORE_SECONDS)
    except (NvresError, TimeoutError) as error:
        return str(error)
    return ""


def leave_pointer(meeting: str, content: bytes) -> None:
    """For nodes that come to this meeting once the host of its rendezvous is gone."""
    with suppress(OSError, NvresError):
        if _read_pointer(meeting) != content:
            discovery.write_whole(_pointer(meeting), content)


def find_pointer(meeting: str) -> bytes | None:
    with suppress(NvresError, TimeoutError):
        return BackgroundCall(lambda: _read_pointer(meeting), "home").result(_STORE_SECONDS)
    return None


def is_running(spec: StoreSpec) -> bool:
    """A job that was killed whole leaves its last heartbeat, so this waits to see another."""
    store, deadline = open_store(spec, job_keys()), time.monotonic() + _SECONDS_TO_MOVE
    seen: set[float] = set()
    with suppress(NvresError):
        while len(seen) < 2 and time.monotonic() < deadline:
            if beat := Heartbeat.read(store, Claim.newest_number(store)):
                if beat.outcome or time.time() - beat.time > _RECENT_SECONDS:
                    return False
                seen.add(beat.time)
            time.sleep(HEARTBEAT_SECONDS / 5)
    return len(seen) == 2


def _pointer(meeting: str) -> Path:
    return discovery.home() / shared_stores.FOLDER / f"{meeting}.json"


def _read_pointer(meeting: str) -> bytes | None:
    discovery.refresh(_pointer(meeting).parent)
    with suppress(OSError):
        return _pointer(meeting).read_bytes()
    return None
