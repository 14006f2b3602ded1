"""The arguments of `nvres exec`, and its exit."""

import argparse
import os
import resource
import secrets
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from nvres.launch import flags
from nvres.launch.exec import preflight
from nvres.launch.exec.loop import ExecLoop
from nvres.link import job_urls
from nvres.link.exec_socket import ExecSettings
from nvres.log import log
from nvres.rank import identity
from nvres.wire import alert_urls
from nvres.wire.errors import NvresError
from nvres.wire.text import plain

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def main() -> NoReturn:
    job_urls.hide()
    settings, command = parse(sys.argv[1:])
    try:
        if identity.is_disabled():
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvp(command[0], command)
        if "--preflight" in settings.flags and not preflight.may_start(command):
            sys.exit(1)
        loop = ExecLoop(command, settings)
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        advice = "; for a script, put `python` before it" if command[0].endswith(".py") else ""
        log.error("cannot run %s: %s%s", plain(command[0]), error.strerror, advice)
        sys.exit(_NOT_EXECUTABLE if isinstance(error, PermissionError) else _NOT_FOUND)
    _exit_like_the_command(loop.run())


def parse(words: list[str]) -> tuple[ExecSettings, list[str]]:
    parser = _parser()
    given = parser.parse_args(words)
    ours = words[: len(words) - len(given.command)]
    if not (command := given.command[given.command[:1] == ["--"] :]):
        parser.error("give a command, as in `nvres exec -- accelerate launch train.py`")
    if not 0 <= given.max_restarts < 2**31:
        parser.error("--max-restarts must be 0 or more")
    if alert_urls.is_url(command[0]):
        parser.error(alert_urls.ONE_TO_A_FLAG)
    try:
        sealed = job_urls.accept(given.notify)
    except NvresError as error:
        parser.exit(2, f"nvres: {error}\n")
    settings = ExecSettings(
        id=secrets.token_hex(10),
        flags=tuple(w for w in ours if w not in ("--", *given.notify) and "--notify" not in w),
        watch=not given.no_watch,
        keep_progress=given.keep_progress,
        logs=not given.no_logs,
        share_logs=given.share_logs,
        evict_stragglers=given.evict_stragglers,
        max_restarts=given.max_restarts,
        hang_timeout=given.hang_timeout,
        notify=sealed,
    )
    return settings, command


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nvres exec",
        usage="%(prog)s [FLAGS] -- COMMAND...",
        description="Run any launcher's command with nvres on. Its exit code is the command's.",
        allow_abbrev=False,
    )
    flags.add_version(parser)
    how_many = "How many faults may start all processes again (0, or torchelastic's own setting)."
    flags.add(parser, "max-restarts", type=int, default=0, metavar="N", help=how_many)
    flags.add_notify(parser, parser)
    elastic = parser.add_argument_group("where the command ends up in torchelastic")
    anywhere = ("keep-progress", "preflight", "share-logs", "no-logs", "no-watch", "hang-timeout")
    for name, meaning in flags.SWITCHES.items():
        flags.add(parser if name in anywhere else elastic, name, action="store_true", help=meaning)
    for name, details in flags.OPTIONS.items():
        flags.add(parser if name in anywhere else elastic, name, **details)
    flags.add(elastic, "pass-local-rank", action="store_true", help=flags.PASS_LOCAL_RANK)
    flags.add(elastic, "signals-to-handle", metavar="NAME,...", help=flags.SIGNALS_TO_HANDLE)
    flags.add(elastic, "shutdown-timeout", type=int, metavar="SECONDS", help=flags.SHUTDOWN_TIMEOUT)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _exit_like_the_command(code: int) -> NoReturn:
    """A shell stops its script or loop only if the command died of the Ctrl-C."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to put back.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code if code >= 0 else 128 - code)
