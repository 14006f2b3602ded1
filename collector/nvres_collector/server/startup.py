"""Starting and ending a collector: an operator's for any number of jobs, or one job's own."""

import gc
import logging
import os
import resource
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.keys import load_keys
from nvres_collector.core.collector import Collector
from nvres_collector.journal import Archive
from nvres_collector.server.gate import Gate
from nvres_collector.server.loop import Loop, clock

_LINGER_SECONDS = 2.0
_UNUSED_SECONDS = 30.0
_log = logging.getLogger("nvres")


def serve(bind: Address, metrics: Address | None = None) -> None:
    """Serve until SIGTERM or SIGINT."""
    logging.basicConfig(format="nvres: %(message)s")
    try:
        listener = bind.listen()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise NvresError(f"cannot listen on {bind} ({reason}); choose another --bind") from None
    host = socket.gethostname() if bind.host in ("0.0.0.0", "::") else bind.host
    address = Address(host, listener.getsockname()[1])
    core = Collector(secrets.token_hex(3), clock(), standalone=True)
    name = f"standalone-{socket.gethostname()}-{address.port}"
    stopped: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: stopped.append(number))
    _run(listener, address, name, core, metrics, is_done=lambda: bool(stopped), greet=True)


def serve_job(listener: socket.socket, address: Address, key: str, *, only: bool) -> None:
    """Serve until the jobs are gone."""
    began = clock()
    core = Collector(secrets.token_hex(3), began, standalone=False, only=key if only else None)

    def is_done() -> bool:
        states = [run.job.state for run in core.runs.values()]
        if any(state.phase != "ended" for state in states):
            return False
        ends = (state.phase_began + _LINGER_SECONDS for state in states)
        return clock() >= max(ends, default=began + _UNUSED_SECONDS)

    _run(listener, address, key, core, None, is_done=is_done, greet=False)


def _run(
    listener: socket.socket,
    address: Address,
    name: str,
    core: Collector,
    metrics_address: Address | None,
    *,
    is_done: Callable[[], bool],
    greet: bool,
) -> None:
    core.most_connections = _raise_descriptor_limit() - 64
    with ExitStack() as stack:
        gate = stack.enter_context(closing(Gate(listener, load_keys())))
        archive = stack.enter_context(closing(Archive(address)))
        metrics = None
        if metrics_address:
            from nvres_collector.metrics import Metrics

            metrics = stack.enter_context(closing(Metrics(metrics_address)))
        for state, events in archive.recover():
            core.recover(state, events)
        try:
            discovery.announce(name, address, os.getpid())
        except OSError as error:
            _log.warning("no connection file (%s); give commands the address %s", error, address)
        stack.callback(discovery.withdraw, name, os.getpid())
        if greet:
            print(f"Listening on {address}. Give jobs NVRES_COLLECTOR={address}", flush=True)
        if metrics:
            print(f"Metrics are at http://{metrics.address}/metrics", flush=True)
        tune_garbage_collection()
        loop = Loop(gate, core, archive, metrics)
        while not is_done():
            loop.turn()


def tune_garbage_collection() -> None:
    """The core makes few cycles, and a pass over a large job would hold up its restart."""
    gc.freeze()
    gc.set_threshold(50_000)


def _raise_descriptor_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
