"""The `nvres-run` command."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from nvres.agent import signals
from nvres.launch.fork_server import ForkServer, start_fork_server
from nvres.launch.program import run_program
from nvres.link import job_urls

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a job as torchrun would. This forks, so call it only in a process without threads."""
    job_urls.hide()
    # The fork server is forked first, so that it inherits no thread, socket or CUDA state.
    forked = start_fork_server()
    if not isinstance(forked, ForkServer):
        run_program(forked)
        sys.exit(0)

    signals.exit_on(signals.STOPPING)  # Importing torch takes seconds.
    from nvres.launch.launcher import launch

    code = launch(sys.argv[1:] if arguments is None else arguments, forked)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # Finalising torch takes a second, and its store threads may block.
