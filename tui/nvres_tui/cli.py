"""The `nvres` and `nvres-top` commands. Each subcommand imports what it needs only when used."""

import difflib
import importlib
import io
import os
import sys
from typing import NoReturn

import click

from nvres.wire import alert_urls
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.text import plain
from nvres_tui.commands import positive_seconds

_COMMANDS = {
    "demo": __name__,
    "top": "nvres_tui.commands.status",
    "exec": "nvres.launch.exec",
    "run": "nvres.launch",
    "status": "nvres_tui.commands.status",
    "explain": "nvres_tui.commands.explain",
    "restart": "nvres_tui.commands.restart",
    "stacks": "nvres_tui.commands.status",
    "logs": "nvres_tui.commands.logs",
    "profile": "nvres_tui.commands.profile",
    "events": "nvres_tui.commands.history",
    "report": "nvres_tui.commands.report",
    "compare": "nvres_tui.commands.compare",
    "jobs": "nvres_tui.commands.history",
    "hosts": "nvres_tui.commands.hosts",
    "metrics": "nvres_tui.commands.metrics",
    "key": __name__,
    "doctor": "nvres.health.doctor",
    "collector": __name__,
}
"""The module of each subcommand, in the order of `--help`."""
_SDK_PROGRAM_HELP = {
    "exec": "Run any launcher's command with nvres on.",
    "run": "Launch like torchrun, with monitoring and fast restarts.",
    "doctor": "Check this machine.",
}
_HELP = ["-h", "--help"]
_INTERRUPTED = 130
_with_version = click.version_option(package_name="nvres", message="nvres %(version)s")


class _SdkProgram(click.Command):
    """Replaces this process with a program of the SDK, which reads the arguments itself."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> NoReturn:
        os.execv(sys.executable, [sys.executable, "-m", _COMMANDS[str(self.name)], *args])


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            return _load(cmd_name)
        if near := difflib.get_close_matches(cmd_name, _COMMANDS, 1):
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {near[0]!r}?")
        return None


def _load(name: str) -> click.Command:
    if name in _SDK_PROGRAM_HELP:
        return _SdkProgram(name, help=_SDK_PROGRAM_HELP[name])
    command: click.Command = getattr(importlib.import_module(_COMMANDS[name]), name)
    return command


@click.group(cls=_Commands)
@_with_version
def _nvres() -> None:
    """See which rank of a PyTorch job is slow, and restart the job in place.

    JOB is a job's name, a run from `nvres jobs`, or a collector's HOST:PORT. It may be left out
    when only one job is running.
    """


@click.command()
@click.option("--headless", is_flag=True, help="Print what happens instead of the dashboard.")
@click.option("--seconds", type=positive_seconds, metavar="N", help="Stop after this long.")
@click.option(
    "--simulate",
    type=int,
    metavar="N",
    help="Send N simulated ranks through the real collector.",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"]),
    default="auto",
    help="With auto, GPUs if each rank can have its own. With gpu, ranks share them if need be.",
)
@click.option(
    "--backend", metavar="NAME", help="Of torch.distributed, instead of the device's own."
)
def demo(
    headless: bool, seconds: float | None, simulate: int | None, device: str, backend: str | None
) -> int:
    """Start a real DDP job with a slow rank, and the dashboard on it."""
    from nvres.wire.discovery import home
    from nvres_tui.demo import run_demo

    if simulate is not None and (device != "auto" or backend):
        raise click.UsageError("simulated ranks have no --device or --backend")
    home()  # A bad setting is reported before anything is said to start.
    return run_demo(headless or not sys.stdout.isatty(), seconds, simulate, device, backend)


@click.command()
@click.option(
    "--bind", required=True, metavar="HOST:PORT", help="Where jobs and operators connect."
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here, with no key.")
@click.option("--notify", multiple=True, metavar="URL", help=alert_urls.HELP)
def collector(bind: str, metrics: str | None, notify: tuple[str, ...]) -> None:
    """Run a standalone collector, for any number of jobs."""
    from nvres.wire.address import Address

    address = Address.parse(bind, "--bind")
    metrics_address = None if metrics is None else Address.parse(metrics, "--metrics")
    from nvres_collector.server import serve

    serve(address, metrics_address, notify)


@click.command()
@click.option("--view-only", is_flag=True, help="A key that can watch, and not restart or profile.")
def key(view_only: bool) -> None:
    """Print a key, for NVRES_KEY on hosts that share no home."""
    from nvres.wire.keys import load_keys

    keys = load_keys()
    click.echo(keys.view_only_text if view_only else keys.text)


def main(arguments: list[str] | None = None) -> NoReturn:
    _run(_nvres, "nvres", arguments)


def top_main(arguments: list[str] | None = None) -> NoReturn:
    _run(_with_version(_load("top")), "nvres-top", arguments)


def _run(command: click.Command, name: str, arguments: list[str] | None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        code = command.main(arguments, name, standalone_mode=False, help_option_names=_HELP)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        problem = error.format_message().rstrip(".")
        if path.endswith(" collector"):  # It may repeat a URL that was meant for --notify.
            problem = alert_urls.without_secrets(problem)
        see = " See" if problem.endswith(("?", "?)")) else "; see"
        _fail(f"{problem}{see} `{path} --help`", 2)
    except NvresError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except click.Abort:
        sys.exit(_INTERRUPTED)
    except OSError as error:
        _fail(str(error), 1)
    sys.exit(code or 0)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"nvres: {plain(message)}", err=True)
    sys.exit(code)
