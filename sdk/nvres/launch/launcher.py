"""One node's `nvres-run`, from its arguments to its exit code.

The launcher decides nothing. It tells the agent of signals and exits, and starts the workers that
the agent asks for.
"""

import argparse
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from multiprocessing.connection import wait
from typing import TYPE_CHECKING

from torch.distributed.run import get_args_parser
from torch.distributed.run import run as torchrun

from nvres.agent import signals
from nvres.agent.supervisor import (
    LauncherSignalled,
)
from nvres.launch import error_file, outcomes
from nvres.launch.fork_server import ForkServer, PreloadRequest
from nvres.launch.options import Options, parse, script_arguments
from nvres.link.exec_socket import Call, call_exec
from nvres.log import log
from nvres.rank import identity
from nvres.torch_private.fallback import Feature
from nvres.wire import alert_urls, limits
from nvres.wire.errors import NvresError
from nvres.wire.keys import lend_keys
from nvres.wire.nodes import Launcher, NodeHello, Outcome
from nvres.wire.text import clip

if TYPE_CHECKING:
    from nvres.launch.probe_server import ProbeServer

SUPERVISING = Feature(
    "nvres-run's supervision", instead="It runs as torchrun, with no monitoring or fast restarts"
)
with SUPERVISING.guard():  # These import torchelastic's inner parts.
    from nvres.launch.agent_process import TICK_SECONDS, AgentProcess
    from nvres.launch.rendezvous import Rendezvous, join_rendezvous
    from nvres.launch.workers import WorkerGroup, check_devices, node_environment
    from nvres.torch_private import elastic

    elastic.check()

_SECONDS_FOR_LATECOMERS = 3.0
"""torchelastic's waiting nodes look at the store once a second."""


def launch(words: Sequence[str], server: ForkServer) -> int:
    """Like torchrun, 2 for what its parser refuses and 1 for every other failure."""
    try:
        given = parse(words)
        if given.notify:  # They are sealed by now. The agent inherits them, and no worker does.
            os.environ[alert_urls.VARIABLE] = given.notify
        is_plain = identity.is_disabled() or not SUPERVISING.is_on
        if is_plain:
            outcome = _plain_torchrun(given)
        else:
            # It is forked before the options are checked, which may start CUDA.
            with _probe_server(given) as probes:
                outcome = _run(_checked(given), server, probes)
    except SystemExit as parser_exit:
        return int(parser_exit.code or 0)
    except NvresError as error:
        outcome = Outcome(False, str(error))
    finally:
        server.close()
    if not outcome.ok:
        error_file.record(outcome.summary, outcome.traceback)
        outcomes.say(outcome)
    return 0 if outcome.ok else 1


def _plain_torchrun(given: argparse.Namespace) -> Outcome:
    given.training_script_args = script_arguments(given)
    if given.master_port is None:
        given.master_port = get_args_parser().get_default("master_port")
    torchrun(given)
    return Outcome(True)


def _probe_server(given: argparse.Namespace) -> AbstractContextManager["ProbeServer | None"]:
    if not given.preflight:
        return nullcontext()
    from nvres.launch.probe_server import ProbeServer  # Other launchers need no NVML.

    return closing(ProbeServer())


def _checked(given: argparse.Namespace) -> Options:
    try:
        options = Options.of(given)
        check_devices(options)
        options.program.check()
    except (ValueError, AssertionError, RuntimeError, OSError) as error:
        raise NvresError(f"cannot run with these options: {error}; see --help") from None
    return options


def _run(options: Options, server: ForkServer, probes: "ProbeServer | None") -> Outcome:
    signals.exit_on(options.stopping)
    call_exec(Call(is_launcher=True))
    common = node_environment(options) | lend_keys()
    server.send(PreloadRequest(common, options.program, options.preload, options.stopping))
    rendezvous = join_rendezvous(options)
    hello = _hello(options, rendezvous, preflight=probes is not None)
    if probes:
        config = options.elastic
        probes.describe(config.nproc_per_node, config.local_addr, rendezvous.collector)
    common |= rendezvous.elastic_agent.start_watchdog()
    common |= {"NVRES_COLLECTOR": str(rendezvous.collector), "NVRES_JOB": hello.job.name}
    workers = WorkerGroup(options, server, hello, common)
    queue = signals.SignalQueue([*options.stopping, *signals.FORWARDED])
    agent = AgentProcess(hello, rendezvous, options)
    if rendezvous.is_first:
        log.warning("watch this job with: nvres-top")
    outcome = rendezvous.elastic_agent.run_around(
        lambda: _serve(agent, workers, server, probes, queue)
    )
    workers.close()
    if rendezvous.is_first and _others_may_come(options):
        time.sleep(max(0.0, rendezvous.ended_at + _SECONDS_FOR_LATECOMERS - time.monotonic()))
    return outcome


def _serve(
    agent: "AgentProcess",
    workers: "WorkerGroup",
    server: ForkServer,
    probes: "ProbeServer | None",
    queue: signals.SignalQueue,
) -> Outcome:
    while agent.outcome is None:
        wanted = agent.read()
        if probes and wanted:
            probes.close()  # The workers get their GPUs to themselves.
        elif probes:
            probes.obey(agent.probe)
        failures = [event for worker in wanted for event in workers.start(worker)]
        events = [*workers.events(), *(probes.answers() if probes else ())]
        # Signals go first: a worker that the same signal has ended did not fail.
        agent.tell([*map(LauncherSignalled, queue.take()), *failures, *events])
        agent.keep_running(is_training=bool(workers.running))
        if agent.outcome is None:
            sources = [queue.fileno(), *agent.descriptors(), *server.descriptors()]
            wait([*sources, *(probes.descriptors() if probes else ())], TICK_SECONDS)
    return agent.outcome


def _hello(options: Options, rendezvous: "Rendezvous", *, preflight: bool) -> NodeHello:
    config, joined = options.elastic, rendezvous.round
    return NodeHello(
        job=identity.job_ref(
            rendezvous.job_key, None, options.program.job_name, shares_logs=options.share_logs
        ),
        host=identity.host_name(),
        node=secrets.token_hex(10),
        launcher=Launcher(
            workers=config.nproc_per_node,
            min_nodes=config.min_nodes,
            max_nodes=config.max_nodes,
            address=rendezvous.address,
            role=clip(config.role, limits.NAME_CHARS),
            max_restarts=config.max_restarts,
            hang_timeout=options.hang_timeout,
            node_timeout=options.node_timeout,
            evict_stragglers=options.evict_stragglers,
            preflight=preflight,
            shutdown_timeout=options.shutdown_timeout,
            first_rank=joined.rank if joined else None,
            first_size=joined.size if joined else None,
            node_rank=config.rdzv_configs["rank"] if config.rdzv_backend == "static" else None,
        ),
    )


def _others_may_come(options: Options) -> bool:
    config = options.elastic
    return config.rdzv_backend != "static" and not config.rdzv_endpoint.endswith(":0")
