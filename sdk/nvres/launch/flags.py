"""The flags that nvres adds to torchrun's, which `nvres-run` and `nvres exec` both take."""

import argparse
import math
from importlib.metadata import version
from typing import Any, NoReturn

from nvres.wire import alert_urls


def seconds(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return number


SWITCHES = {
    "keep-progress": "Have an unmodified Transformers or Lightning script go on, after a restart, "
    "from the step that it was at.",
    "evict-stragglers": "Replace a slow host with a spare node, once it has cost as much as the "
    "restart would.",
    "share-logs": "Let a view-only key read the ranks' output. Also NVRES_SHARE_LOGS=1.",
    "no-logs": "Keep no output for `nvres logs`, so that ranks write straight to its destination.",
    "preflight": "Test each host and its links before the first step, in under 30 s, and leave "
    "bad hosts out.",
    "no-watch": "Don't turn on nvres.watch() in the workers, or recognise their trainers.",
    "no-warm-start": "Start each worker as a new interpreter. For scripts that set environment "
    "variables before they import torch.",
}
OPTIONS: dict[str, dict[str, Any]] = {
    "preload": {
        "default": "",
        "metavar": "MODULE,...",
        "help": "Further modules to import once, before workers are forked.",
    },
    "hang-timeout": {
        "type": seconds,
        "metavar": "SECONDS",
        "help": "Restart all processes when a job without a Wrapper stands still this long.",
    },
    "node-timeout": {
        "type": seconds,
        "default": 30.0,
        "metavar": "SECONDS",
        "help": "How long a node or the collector may be silent before it counts as lost (30).",
    },
}
PASS_LOCAL_RANK = (
    "Give the script --local-rank=N, or --local_rank=N if this flag is spelled with "
    "underscores or the script knows only that spelling."
)
SIGNALS_TO_HANDLE = "Signals that stop the job."
SHUTDOWN_TIMEOUT = "Seconds from TERM to KILL (30)."


def add(group: "argparse._ActionsContainer", name: str, **details: Any) -> None:
    """Like torchrun's flags, each has a spelling with underscores too."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    group.add_argument(*spellings, **details)


def add_notify(parser: argparse.ArgumentParser, group: "argparse._ActionsContainer") -> None:
    """Also keeps the parser's errors, which repeat what was typed, from showing a URL."""
    add(group, "notify", action="append", default=[], metavar="URL", help=alert_urls.HELP)
    complain = parser.error

    def error(message: str) -> NoReturn:
        complain(alert_urls.without_secrets(message))

    parser.error = error  # type: ignore[method-assign]


def add_version(group: "argparse._ActionsContainer") -> None:
    add(group, "version", action=_Version, nargs=0, help="Print the version of nvres and exit.")


class _Version(argparse.Action):
    """Looked up only on request, so that a copy without package metadata still launches."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"nvres {version('nvres')}")
        parser.exit()
