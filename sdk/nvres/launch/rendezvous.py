"""The one rendezvous, at which every node learns where the collector is.

The first node closes it afterwards. That turns away late and spare nodes, which then read the
same address from the back end's store, or from the shared home once that store's host is lost.
"""

import secrets
import socket
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousGracefulExitError,
)
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.elastic.utils.store import barrier
from torch.distributed.launcher.api import LaunchConfig

from nvres import descriptors
from nvres.launch import job_store
from nvres.launch.options import Options
from nvres.link.locator import Locator
from nvres.log import log
from nvres.rank import identity
from nvres.rank.faults import summarize
from nvres.torch_private.elastic import ElasticAgent, Round
from nvres.wire.address import Address, until_resolved
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.failover import StoreSpec

_JOB_ADDRESS = "nvres/job-address"
_HOSTED, _JOB_KEY, _NO_STORE = "nvres/hosted", "nvres/job-key", "nvres/no-store"
_ONE_NODE = (
    "a job of one node goes to a spare if its launcher ends, but not if its host falls silent, "
    "since that may be training on"
)
_SINGLE_POINT = (
    "this node is a single point of failure, since the nodes have no store in common (%s). To let "
    "the job outlive it, set NVRES_HOME to a folder that all nodes share, or use --rdzv-backend "
    "etcd-v2, or run `nvres collector` on another machine and set NVRES_COLLECTOR to it"
)


class JobAddress(msgspec.Struct, frozen=True):
    """What the first node leaves in the store for the others."""

    job_key: str
    collector: str
    at_endpoint: bool = False
    """The first node knows no name by which others reach it, but each has one in its endpoint."""
    can_move: bool = False

    def collector_for(self, config: LaunchConfig) -> Address:
        address, host = Address.parse(self.collector), endpoint_host(config)
        return (
            Address(host, address.port) if self.at_endpoint and not is_local_name(host) else address
        )


@dataclass(frozen=True)
class Rendezvous:
    elastic_agent: ElasticAgent
    job_key: str
    collector: Address
    job_store: StoreSpec | None
    """Given if the collector can move."""
    address: str
    """The name by which other nodes reach this one."""
    round: Round | None
    """None for a node that came late."""
    is_first: bool
    """This node has started the collector."""
    ended_at: float

    @property
    def store_if_late(self) -> Address | None:
        """The first node's store, by which a late node can tell whether the job is still there."""
        store = self.elastic_agent.lasting_store
        return (
            Address(store.host, store.port) if not self.round and hasattr(store, "port") else None
        )


def join_rendezvous(options: Options) -> Rendezvous:
    """Waits on a thread, because torch's stores hold up signal handlers."""
    result = BackgroundCall(lambda: _join(options), "rendezvous")
    while not result.wait(0.1):  # A signal that reaches another thread does not end a wait.
        pass
    try:
        return result.result()
    except NvresError:
        raise
    except Exception as error:
        log.debug("the rendezvous failed", exc_info=True)
        cause = error.__cause__ if isinstance(error, RendezvousError) else None
        raise NvresError(
            f"the rendezvous failed ({summarize(cause or error)}); check that all nodes run, "
            "with the same --rdzv-backend, --rdzv-endpoint, --rdzv-id and --nnodes"
        ) from None


def _join(options: Options) -> Rendezvous:
    config = options.elastic
    joined, first = None, False
    if job := _running_job(options):
        # Its rendezvous may be gone, and a static one connects to nothing until it is asked to.
        idle = replace(config, rdzv_backend="static", rdzv_configs={"rank": 0})
        idle.rdzv_endpoint = "localhost:1"
        agent = ElasticAgent(idle, options.program.target)
    else:
        agent = ElasticAgent(config, options.program.target)
        job, joined, first = _meet(agent, options)
    spec = job_store.spec_for(config, job.job_key) if job.can_move else None
    if spec and not joined and (problem := job_store.why_unusable(spec)):
        log.warning(
            "this node will be lost if the collector moves, as it has no store: %s", problem
        )
        spec = None
    if config.max_nodes == 1 and not (joined or options.collector):
        log.warning(_ONE_NODE)
    if spec and spec.kind == "home":
        pointer = partial(
            job_store.leave_pointer, _meeting(options), spec, msgspec.json.encode(job)
        )
        BackgroundCall(pointer, "home")
    static_master = config.rdzv_backend == "static" and config.rdzv_configs["rank"] == 0
    return Rendezvous(
        elastic_agent=agent,
        job_key=job.job_key,
        collector=options.collector or job.collector_for(config),
        job_store=spec,
        address=endpoint_host(config) if static_master else _own_address(config),
        round=joined,
        is_first=first,
        ended_at=time.monotonic(),
    )


def _running_job(options: Options) -> JobAddress | None:
    """The job that has met at this endpoint, if it goes on. Its first node may be this one."""
    found = options.elastic.max_nodes > 1 and job_store.find_running_job(_meeting(options))
    return msgspec.json.decode(found, type=JobAddress) if found else None


def _meeting(options: Options) -> str:
    config, script = options.elastic, Path(options.program.target).name
    host, port = parse_rendezvous_endpoint(config.rdzv_endpoint, default_port=0)
    host = socket.gethostname() if is_local_name(host) else host
    return identity.digest(config.rdzv_backend, host, port, config.run_id, config.max_nodes, script)


def _meet(agent: ElasticAgent, options: Options) -> tuple[JobAddress, Round | None, bool]:
    """Returns this node's round unless it came late, and whether it has started the collector."""
    config = options.elastic
    lasting_key = f"{_JOB_ADDRESS}/{config.run_id}"
    try:
        joined = agent.join_round()
    except (RendezvousClosedError, RendezvousGracefulExitError):
        if agent.lasting_store is None or not agent.lasting_store.check([lasting_key]):
            raise NvresError(
                f"the rendezvous {config.run_id!r} is closed; choose another --rdzv-id"
            ) from None
        job = msgspec.json.decode(agent.lasting_store.get(lasting_key), type=JobAddress)
        return job, None, False
    returning = joined.store.check([_JOB_ADDRESS])  # A static rendezvous never closes.
    hosts_store = _hosts(agent.lasting_store)
    first = not returning and _is_first(joined, hosts_store)
    job_key, why_no_store = secrets.token_hex(10), ""
    if not returning and config.max_nodes > 1:
        why_no_store = _look_at_store(config, joined, job_key if first else None)
    if first:
        text = msgspec.json.encode(_start_collector(options, hosts_store, job_key, why_no_store))
        if agent.lasting_store is not None:
            agent.lasting_store.set(lasting_key, text)
        joined.store.set(_JOB_ADDRESS, text)
    job = msgspec.json.decode(joined.store.get(_JOB_ADDRESS), type=JobAddress)
    agent.handler.shutdown()
    return job, None if returning else joined, first


def _look_at_store(config: LaunchConfig, joined: Round, new_key: str | None) -> str:
    """Why some node lacks the job's store, if one does. The first has the key, and sets it up."""
    job_key = new_key or joined.store.get(_JOB_KEY).decode()
    spec = job_store.spec_for(config, job_key)
    if problem := job_store.why_unusable(spec, set_up=bool(new_key)):
        joined.store.set(_NO_STORE, f"on {identity.host_name()}, {problem}")
    if new_key:
        joined.store.set(_JOB_KEY, job_key)
    barrier(joined.store, joined.size, "nvres/looked")
    return joined.store.get(_NO_STORE).decode() if joined.store.check([_NO_STORE]) else ""


def _is_first(joined: Round, hosts_store: bool) -> bool:
    """The host of the rendezvous, so that the job depends on one node and not two; else rank 0."""
    if hosts_store:
        joined.store.set(_HOSTED, "1")
    barrier(joined.store, joined.size, "nvres/met")
    return hosts_store or (joined.rank == 0 and not joined.store.check([_HOSTED]))


def _hosts(store: object) -> bool:
    port = getattr(store, "port", None)
    return port is not None and descriptors.listens_on(port)


def _start_collector(
    options: Options, hosts_store: bool, job_key: str, why_no_store: str
) -> JobAddress:
    config = options.elastic
    spec = (
        job_store.spec_for(config, job_key) if config.max_nodes > 1 and not why_no_store else None
    )
    host = endpoint_host(config) if hosts_store else _own_address(config)
    is_nameless = hosts_store and is_local_name(host) and config.max_nodes > 1
    if is_nameless:
        host = config.local_addr or _all_addresses()
    static_and_alone = config.rdzv_backend == "static" and config.max_nodes == 1
    single_node = static_and_alone or Address(host, 0).is_loopback
    locator = Locator(job_key, options.collector, host, single_node, store=spec)
    address = until_resolved(
        locator.find if options.collector else locator.start, options.node_timeout
    )
    if locator.has_started_one and why_no_store:
        log.warning(_SINGLE_POINT, why_no_store)
    at_endpoint = is_nameless and not (config.local_addr or options.collector)
    return JobAddress(job_key, str(address), at_endpoint, bool(spec) and locator.has_started_one)


def endpoint_host(config: LaunchConfig) -> str:
    return parse_rendezvous_endpoint(config.rdzv_endpoint, default_port=0)[0]


def is_local_name(host: str) -> bool:
    """Whether the name stands for a different machine on each node, as localhost does."""
    return Address(host, 0).is_loopback or host in ("0.0.0.0", "::")


def _all_addresses() -> str:
    """A collector that is given its host's name listens on all of that host's addresses."""
    name = socket.gethostname()
    try:
        Address(name, 0).listen().close()
    except (OSError, NvresError):
        return "0.0.0.0"
    return "0.0.0.0" if is_local_name(name) else name


def _own_address(config: LaunchConfig) -> str:
    return config.local_addr or socket.getfqdn()
