"""The one rendezvous, at which every node learns where the collector is.

The first node closes it afterwards. That turns away late and spare nodes, which then read the
same address from the back end's store.
"""

import secrets
import socket
import time
from dataclasses import dataclass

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
from nvres.launch.options import Options
from nvres.link.locator import Locator
from nvres.log import log
from nvres.rank.faults import summarize
from nvres.torch_private.elastic import ElasticAgent, Round
from nvres.wire.address import Address, until_resolved
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError

_JOB_ADDRESS = "nvres/job-address"
_HOSTED = "nvres/hosted"


class JobAddress(msgspec.Struct, frozen=True):
    """What the first node leaves in the store for the others."""

    job_key: str
    collector: str
    at_endpoint: bool = False
    """The first node knows no name by which others reach it, but each has one in its endpoint."""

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
    agent = ElasticAgent(config, options.program.target)
    lasting_key = f"{_JOB_ADDRESS}/{config.run_id}"
    try:
        joined: Round | None = agent.join_round()
    except (RendezvousClosedError, RendezvousGracefulExitError):
        if agent.lasting_store is None or not agent.lasting_store.check([lasting_key]):
            raise NvresError(
                f"the rendezvous {config.run_id!r} is closed; choose another --rdzv-id"
            ) from None
        joined, text, first = None, agent.lasting_store.get(lasting_key), False
    else:
        assert joined is not None
        returning = joined.store.check([_JOB_ADDRESS])  # A static rendezvous never closes.
        hosts_store = _hosts(agent.lasting_store)
        first = not returning and _is_first(joined, hosts_store)
        if first:
            text = msgspec.json.encode(_start_collector(options, hosts_store))
            if agent.lasting_store is not None:
                agent.lasting_store.set(lasting_key, text)
            joined.store.set(_JOB_ADDRESS, text)
        text = joined.store.get(_JOB_ADDRESS)
        agent.handler.shutdown()
        joined = None if returning else joined
    job = msgspec.json.decode(text, type=JobAddress)
    static_master = config.rdzv_backend == "static" and config.rdzv_configs["rank"] == 0
    return Rendezvous(
        elastic_agent=agent,
        job_key=job.job_key,
        collector=options.collector or job.collector_for(config),
        address=endpoint_host(config) if static_master else _own_address(config),
        round=joined,
        is_first=first,
        ended_at=time.monotonic(),
    )


def _is_first(joined: Round, hosts_store: bool) -> bool:
    """The host of the rendezvous, so that the job depends on one node and not two; else rank 0."""
    if hosts_store:
        joined.store.set(_HOSTED, "1")
    barrier(joined.store, joined.size, "nvres/met")
    return hosts_store or (joined.rank == 0 and not joined.store.check([_HOSTED]))


def _hosts(store: object) -> bool:
    port = getattr(store, "port", None)
    return port is not None and descriptors.listens_on(port)


def _start_collector(options: Options, hosts_store: bool) -> JobAddress:
    config, job_key = options.elastic, secrets.token_hex(10)
    host = endpoint_host(config) if hosts_store else _own_address(config)
    is_nameless = hosts_store and is_local_name(host) and config.max_nodes > 1
    if is_nameless:
        host = config.local_addr or _all_addresses()
    static_and_alone = config.rdzv_backend == "static" and config.max_nodes == 1
    single_node = static_and_alone or Address(host, 0).is_loopback
    locator = Locator(job_key, options.collector, host, single_node)
    if options.collector:
        return JobAddress(job_key, str(until_resolved(locator.find, options.node_timeout)))
    address = until_resolved(locator.start, options.node_timeout)
    return JobAddress(job_key, str(address), is_nameless and not config.local_addr)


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
