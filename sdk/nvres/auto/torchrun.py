"""Hands a launch by torchelastic over to `nvres-run`.

That runs as a child, since its fork server needs a process that has started no thread and no CUDA,
and since callers such as accelerate go on afterwards.
"""

import argparse
import functools
import signal
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

from nvres.agent import signals
from nvres.link.exec_socket import ExecSettings
from nvres.rank import identity


def hand_over_runs(torchrun: ModuleType) -> None:
    """Replaces `torch.distributed.run.run`, except in `nvres-run`, which may fall back on it."""
    run = torchrun.run

    @functools.wraps(run)
    def run_with_nvres(args: argparse.Namespace) -> None:
        settings = ExecSettings.find()
        if settings is None or identity.is_disabled() or "nvres.launch.launcher" in sys.modules:
            run(args)
        else:
            _run(command_line(args, torchrun.get_args_parser(), settings.flags))

    torchrun.run = run_with_nvres  # type: ignore[attr-defined]


def run_module_by_import(name: str) -> None:
    """Has `python -m NAME` import that module and call its `main`."""

    class Main:
        def find_spec(self, wanted: str, *_: object) -> ModuleSpec | None:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            return ModuleSpec(name, self, origin=name)  # type: ignore[arg-type]

        def get_code(self, _: str) -> CodeType:
            return compile(f"from {name} import main; main()", f"<{name}>", "exec")

    sys.meta_path.insert(0, Main())


def command_line(
    args: argparse.Namespace, parser: argparse.ArgumentParser, ours: tuple[str, ...]
) -> list[str]:
    """The words that give `nvres-run` these arguments. Our own come last, and so prevail.

    `nvres-run` also puts them first by itself, for a command that calls it and not torchrun.
    """
    defaults = vars(parser.parse_args([script := args.training_script]))
    words = [] if getattr(args, "use_env", True) else ["--pass-local-rank"]
    for name, default in defaults.items():
        value = getattr(args, name, default)
        if name != "training_script_args" and value not in (default, None) and value is not False:
            flag = f"--{name.replace('_', '-')}"
            words.append(flag if value is True else f"{flag}={_as_text(value)}")
    return [*words, *ours, script, *map(str, args.training_script_args)]


def _as_text(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)


def _run(words: list[str]) -> None:
    """Ends as torchrun's `run` does, but for its long traceback after a failure."""
    from torch.distributed.elastic.multiprocessing.api import SignalException

    sys.stdout.flush()
    received: list[signal.Signals] = []
    # In a session of its own, it gets a terminal's signals once, through this process.
    with subprocess.Popen(
        [sys.executable, "-m", "nvres.launch", *words],
        start_new_session=True,
        preexec_fn=signals.dying_with_this_process(),
        close_fds=False,
    ) as launcher:

        def pass_on(number: signal.Signals) -> None:
            received.append(number)
            launcher.send_signal(number)

        with signals.handled([*signals.STOPPING, *signals.FORWARDED], pass_on):
            code = launcher.wait()
    if code and (stop := next((each for each in received if each in signals.STOPPING), None)):
        raise SignalException(f"the launcher got {stop.name}", stop)
    if code:
        raise SystemExit(code if code > 0 else 128 - code)
