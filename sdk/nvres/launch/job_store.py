"""Chooses the store with which a job's collector can move, and finds a running job in the home."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

from nvres.log import log
from nvres.wire import discovery, shared_stores
from nvres.wire.address import Address
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.failover import HEARTBEAT_SECONDS, Claim, Heartbeat, StoreSpec
from nvres.wire.keys import job_keys
from nvres.wire.shared_stores import EtcdStore, FolderStore, open_store

_STORE_SECONDS = 10.0
_RECENT_SECONDS = 600.0
"""A job whose last heartbeat is older is not waited for. This allows for clocks that are off."""
_SECONDS_TO_MOVE = 7.0
_HEARTBEATS_TO_SEE = 2
_ADDRESS = "address"


def spec_for(config: LaunchConfig, job_key: str) -> StoreSpec:
    if config.rdzv_backend not in ("etcd", "etcd-v2"):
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


def leave_pointer(meeting: str, spec: StoreSpec, address: bytes) -> None:
    """A link to the job's folder, for nodes that come once the host of its rendezvous is gone."""
    store, pointer = open_store(spec, job_keys()), _pointer(meeting)
    with suppress(OSError, NvresError):
        if store.get(_ADDRESS) is None:
            store.create(_ADDRESS, address)
        if not pointer.is_symlink() or pointer.readlink().name != spec.job_key:
            (draft := pointer.with_name(f"draft-{secrets.token_hex(8)}")).symlink_to(spec.job_key)
            draft.replace(pointer)


def find_running_job(meeting: str) -> bytes | None:
    """The address that was left with the pointer, if that job goes on."""

    def find() -> bytes | None:
        discovery.refresh(_pointer(meeting).parent)
        store = FolderStore(_pointer(meeting).readlink().name)
        return store.get(_ADDRESS) if _is_running(store) else None

    if not (call := BackgroundCall(find, "home")).wait(4 * HEARTBEAT_SECONDS):
        log.warning("waiting a few seconds to see whether the last job at this endpoint goes on")
    with suppress(OSError, NvresError):
        return call.result(_SECONDS_TO_MOVE + _STORE_SECONDS)
    return None


def _is_running(store: FolderStore) -> bool:
    """A job that was killed leaves its last heartbeat, or a collector that hears nobody."""
    seen, deadline = list[Heartbeat](), time.monotonic() + _SECONDS_TO_MOVE
    while time.monotonic() < deadline:
        if beat := Heartbeat.read(store, Claim.newest_number(store)):
            if beat.outcome or (any(beat.order) and time.time() - beat.time > _RECENT_SECONDS):
                return False
            seen = [] if beat.is_outnumbered else [*seen, beat]
            if len({each.time for each in seen}) >= _HEARTBEATS_TO_SEE:
                return True
        time.sleep(HEARTBEAT_SECONDS / 5)
    return False


def _pointer(meeting: str) -> Path:
    return discovery.home() / shared_stores.FOLDER / f"meeting-{meeting}"
