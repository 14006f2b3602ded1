"""One node's `nvres-run`, from its arguments to its exit code."""

import argparse
import secrets
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from torch.distributed.run import get_args_parser
from torch.distributed.run import run as torchrun

from nvres.launch import arguments, signals
from nvres.launch.keeper import Keeper
from nvres.launch.keeper.messages import Prepare, Will
from nvres.launch.options import Options, script_arguments
from nvres.launch.worker import last_words
from nvres.log import log
from nvres.rank import identity
from nvres.rank.identity import is_disabled
from nvres.torch_private.fallback import Feature
from nvres.wire import limits
from nvres.wire.errors import NvresError
from nvres.wire.keys import lend_keys
from nvres.wire.nodes import Launcher, NodeHello, Outcome
from nvres.wire.text import clip, plain_lines

SUPERVISING = Feature(
    "nvres-run's supervision", instead="It runs as torchrun, with no monitoring or fast restarts"
)
with SUPERVISING.guard():  # These import torchelastic's inner parts.
    from nvres.launch import environment
    from nvres.launch.crew import Crew
    from nvres.launch.meeting import Meeting, meet
    from nvres.launch.node import Node
    from nvres.torch_private import elastic

    elastic.check()

_SECONDS_FOR_LATECOMERS = 3.0
"""torchelastic's waiting nodes look at the store once a second."""


def launch(words: Sequence[str], keeper: Keeper) -> int:
    """Like torchrun, 2 for what its parser refuses and 1 for every other failure."""
    try:
        given = arguments.parse(words)
        is_plain = is_disabled() or not SUPERVISING.is_on
        outcome = _plain_torchrun(given) if is_plain else _run(_checked(given), keeper)
    except SystemExit as parser_exit:
        return int(parser_exit.code or 0)
    except NvresError as error:
        outcome = Outcome(False, str(error))
    finally:
        keeper.close()
    if not outcome.ok:
        _report(outcome)
    return 0 if outcome.ok else 1


def _plain_torchrun(given: argparse.Namespace) -> Outcome:
    given.training_script_args = script_arguments(given)
    if given.master_port is None:
        given.master_port = get_args_parser().get_default("master_port")
    torchrun(given)
    return Outcome(True)


def _checked(given: argparse.Namespace) -> Options:
    try:
        options = Options.of(given)
        environment.check(options)
        options.program.check()
    except (ValueError, AssertionError, RuntimeError, OSError) as error:
        raise NvresError(f"cannot run with these options: {error}; see --help") from None
    return options


def _run(options: Options, keeper: Keeper) -> Outcome:
    signals.exit_on(options.stopping)
    common = environment.of_node(options) | lend_keys()
    keeper.ask(Prepare(common, options.program, options.preload, options.stopping))
    meeting = meet(options)
    hello = _hello(options, meeting)
    common |= meeting.agent.start_watchdog()
    common |= {"NVRES_COLLECTOR": str(meeting.collector), "NVRES_JOB": hello.job.name}
    crew = Crew(options, keeper, hello, common)
    node = Node(options, hello, meeting, keeper, crew)
    keeper.ask(Will(hello, meeting.collector))
    if meeting.first:
        log.warning("watch this job with: nvres-top")
    outcome = meeting.agent.run_around(node.run)
    crew.close()
    if meeting.first and _others_may_come(options):
        time.sleep(max(0.0, meeting.ended_at + _SECONDS_FOR_LATECOMERS - time.monotonic()))
    return outcome


def _hello(options: Options, meeting: "Meeting") -> NodeHello:
    config, joined = options.elastic, meeting.round
    return NodeHello(
        job=identity.job_ref(meeting.job_key, None, options.program.job_name),
        host=identity.host_name(),
        node=secrets.token_hex(10),
        launcher=Launcher(
            workers=config.nproc_per_node,
            min_nodes=config.min_nodes,
            max_nodes=config.max_nodes,
            address=meeting.address,
            role=clip(config.role, limits.NAME_CHARS),
            max_restarts=config.max_restarts,
            hang_timeout=options.hang_timeout,
            node_timeout=options.node_timeout,
            shutdown_timeout=options.shutdown_timeout,
            first_rank=joined.rank if joined else None,
            first_size=joined.size if joined else None,
        ),
    )


def _others_may_come(options: Options) -> bool:
    config = options.elastic
    return config.rdzv_backend != "static" and not config.rdzv_endpoint.endswith(":0")


def _report(outcome: Outcome) -> None:
    last_words.record(outcome.summary, outcome.traceback)
    with suppress(OSError):  # The terminal may be what has gone.
        print(plain_lines(f"nvres: {outcome.summary}"), file=sys.stderr)
        if outcome.traceback:
            print(plain_lines(outcome.traceback.rstrip()), file=sys.stderr)
