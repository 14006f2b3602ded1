"""What --preflight can do for a command whose launcher is not ours: check this host first."""

import signal
import subprocess
import sys
from multiprocessing.connection import wait
from pathlib import Path
from signal import Signals

from nvres.agent import signals
from nvres.log import log
from nvres.rank import identity
from nvres.wire.preflight import CHECK_SECONDS, HostChecked, Probe
from nvres.wire.text import plain

_LAUNCHERS = {"torchrun", "nvres-run", "torch.distributed.run", "torch.distributed.launch"}
_BAD = 3
"""The exit code of the checks on a bad host. A crash of theirs has another."""
_SECONDS_TO_ANSWER = 8.0
_NOT_TESTED = (
    "Links and other hosts are tested only if the command goes on to torchrun, "
    "or to another launcher that uses torchelastic"
)


def may_start(command: list[str]) -> bool:
    """False, after saying why, if this host is bad."""
    if _LAUNCHERS & {Path(word).name for word in command}:
        return True  # nvres-run does all of it, and can give a bad host's place to a spare.
    # A process of its own keeps torch out of this one, which lasts as long as the job.
    words, tie = [sys.executable, "-m", __name__], signals.dying_with_this_process()
    with signals.handled([Signals.SIGINT], _die_of):
        return subprocess.call(words, stdin=subprocess.DEVNULL, preexec_fn=tie) != _BAD


def _die_of(number: Signals) -> None:
    """As the command would have, and without a traceback."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _check_this_host() -> HostChecked:
    try:
        from nvres.launch.probe_server import ProbeServer
    except ImportError as error:
        return HostChecked(doubt=f"the Python of `nvres exec` has no usable torch ({error})")
    server = ProbeServer()
    server.obey(Probe(CHECK_SECONDS))
    wait(server.descriptors(), CHECK_SECONDS + _SECONDS_TO_ANSWER)
    answers = [answer for answer in server.answers() if isinstance(answer, HostChecked)]
    server.close()
    return answers[0] if answers else HostChecked(doubt="its checks gave no answer")


def _main() -> int:
    signal.signal(Signals.SIGINT, signal.SIG_DFL)
    checked, host = _check_this_host(), identity.host_name()
    if checked.problem:
        failure = f"{host} failed its preflight, so the command is not run: {checked.problem}"
        log.error("%s\nFix: %s.", plain(failure), plain(checked.fix))
        return _BAD
    verdict = f"could not be judged: {checked.doubt}" if checked.doubt else "passed its checks"
    warning = f", with a warning ({checked.warning})" if checked.warning else ""
    log.warning("%s", plain(f"preflight: {host} {verdict}{warning}. {_NOT_TESTED}"))
    return 0


if __name__ == "__main__":
    sys.exit(_main())
