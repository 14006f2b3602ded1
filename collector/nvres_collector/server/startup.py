"""Starting and ending a collector: an operator's for any number of jobs, or one job's own."""

import gc
import logging
import os
import resource
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from msgspec import msgpack

from nvres.wire import alert_urls, discovery
from nvres.wire.address import Address, until_resolved
from nvres.wire.background import BackgroundCall
from nvres.wire.discovery import home
from nvres.wire.errors import NvresError
from nvres.wire.failover import HEARTBEAT_SECONDS, StoreSpec
from nvres.wire.keys import load_keys
from nvres.wire.shared_stores import open_store
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.collector import Collector
from nvres_collector.failover.leadership import Leadership
from nvres_collector.failover.log import Handover
from nvres_collector.journal import Archive
from nvres_collector.server.backup import Backup
from nvres_collector.server.loop import EPOCH, Loop, clock
from nvres_collector.server.monitor_thread import MonitorThread
from nvres_collector.server.peer_socket import PeerSocket
from nvres_collector.server.takeover import Claimed, Superseded, recover

_LINGER_SECONDS = 2.0
_UNUSED_SECONDS = 30.0
_RESOLVE_SECONDS = 10.0
_RENEW_SECONDS = 60.0
_HOME_SECONDS = 1.0
_log = logging.getLogger("nvres")


def serve(bind: Address, metrics: Address | None = None, notify: Sequence[str] = ()) -> None:
    """Serve until SIGTERM or SIGINT. The alerts of every job go to `notify`, and NVRES_NOTIFY."""
    alert_urls.blank_in_this_process()
    urls = alert_urls.checked([*notify, *os.environ.get(alert_urls.VARIABLE, "").split()])
    logging.basicConfig(format="nvres: %(message)s")
    home()  # A setting that makes no sense is reported now, and not at the first job.
    try:
        listener = until_resolved(bind.listen, _RESOLVE_SECONDS)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise NvresError(f"cannot listen on {bind} ({reason}); choose another --bind") from None
    host = socket.gethostname() if bind.host in ("0.0.0.0", "::") else bind.host
    address = Address(host, listener.getsockname()[1])
    core = Collector(secrets.token_hex(3), clock(), standalone=True, epoch=EPOCH)
    name = f"standalone-{socket.gethostname()}-{address.port}"
    stopped: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: stopped.append(number))
    _run(
        listener,
        address,
        name,
        core,
        metrics_address=metrics,
        notify=urls,
        is_done=lambda: bool(stopped),
        greet=True,
    )


def serve_job(
    listener: socket.socket,
    address: Address,
    key: str,
    backup: int | None,
    *,
    only: bool,
    store: StoreSpec | None = None,
    claim: int = 1,
) -> None:
    """Serve until the jobs are gone, or until a collector with a later claim has taken over."""
    began = clock()
    name, only_key = secrets.token_hex(3), key if only else None
    core = Collector(name, began, standalone=False, only=only_key, epoch=EPOCH)

    def is_done() -> bool:
        jobs = [run.job for run in core.runs.values()]
        if not jobs:
            return clock() >= began + _UNUSED_SECONDS
        return all(job.phase.is_final and job.seconds_in_phase >= _LINGER_SECONDS for job in jobs)

    kept = None if backup is None else Backup(backup)
    core.store = store
    claimed = Claimed(key, claim, open_store(store, load_keys()), str(address)) if store else None
    with suppress(Superseded):
        _run(
            listener,
            address,
            key,
            core,
            backup=kept,
            claimed=claimed,
            is_done=is_done,
            greet=False,
        )


def _run(
    listener: socket.socket,
    address: Address,
    name: str,
    core: Collector,
    *,
    metrics_address: Address | None = None,
    backup: Backup | None = None,
    claimed: Claimed | None = None,
    notify: Sequence[str] | None = None,
    is_done: Callable[[], bool],
    greet: bool,
) -> None:
    core.most_connections = _raise_descriptor_limit() - 64
    with ExitStack() as stack:
        peer_socket = stack.enter_context(closing(PeerSocket(listener, load_keys())))
        archive = stack.enter_context(closing(Archive(address)))
        metrics = None
        if metrics_address:
            from nvres_collector.metrics import Metrics

            metrics = until_resolved(lambda: Metrics(metrics_address), _RESOLVE_SECONDS)
            stack.callback(metrics.close)
        handover = recover(core, archive, backup, claimed, socket.gethostname())
        stack.enter_context(_announced(name, address, claimed.number if claimed else 1))
        if greet:
            print(f"Listening on {address}. Give jobs NVRES_COLLECTOR={address}", flush=True)
        if metrics:
            print(f"Metrics are at http://{metrics.address}/metrics", flush=True)
        tune_interpreter()
        monitor = stack.enter_context(closing(MonitorThread(_ledgers(archive, handover), clock)))
        leadership = None
        if claimed:
            leadership = Leadership(core, name, claimed.number, claimed.store, BackgroundCall)
            BackgroundCall(partial(_beat_while_busy, leadership), "heartbeat")
        loop = Loop(peer_socket, core, monitor, archive, backup, metrics, leadership, notify)
        while not is_done() or loop.notifier.is_busy:
            loop.turn()
            if leadership and leadership.is_superseded:
                raise Superseded
        loop.finish()
        if leadership:
            leadership.finish()


def _beat_while_busy(leadership: Leadership) -> None:
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        leadership.repeat_heartbeat(clock())


def _ledgers(archive: Archive, handover: Handover | None) -> Callable[[str], Ledger]:
    """The ledger from the store serves once. After that the archive has a newer one."""
    stored = {handover.state.run: handover.ledger} if handover and handover.ledger else {}
    return lambda run: (
        msgpack.decode(stored.pop(run), type=Ledger) if run in stored else archive.ledger(run)
    )


@contextmanager
def _announced(name: str, address: Address, claim: int) -> Iterator[None]:
    try:
        announce = partial(discovery.announce, name, address, os.getpid(), claim)
        BackgroundCall(announce, "the home").result(_HOME_SECONDS if claim > 1 else None)
    except (OSError, NvresError) as error:
        _log.warning("no connection file (%s); give commands the address %s", error, address)
    ended = threading.Event()

    def keep_up() -> None:
        with suppress(NvresError):
            discovery.prune()
        while not ended.wait(_RENEW_SECONDS):
            discovery.renew(name, address, claim)

    # On a thread, since the home's file system may hang.
    threading.Thread(target=keep_up, name="connection-file", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        discovery.withdraw(name, address)


def tune_interpreter() -> None:
    """Keep the garbage collector and other threads from holding up a restart."""
    # Control makes few cycles, and a pass over a large job's objects takes long.
    gc.freeze()
    gc.set_threshold(50_000)
    # Each call into zmq or SQLite frees the GIL, which a busy thread then keeps for this long.
    sys.setswitchinterval(0.001)


def _raise_descriptor_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
