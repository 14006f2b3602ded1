"""An environment of its own for DLRover, which only benchmarks use, and how to launch it."""

import subprocess
import sys

from tests.support.zygote import ROOT

_FOLDER = ROOT / ".versions" / "dlrover"
_NEEDS = ["torch==2.13.0", "numpy"], ["dlrover[k8s]==0.6.1", "protobuf"]
_ISOLATED = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec"]
"""Its master listens on every address, and its shared memory outlives a job that is killed."""
_ISOLATE = "ip link set lo up; mount -t tmpfs tmpfs /dev/shm"
# With this torch, dlrover-run fails where it would start its own master.
_LAUNCH = """
"$0/python" -m dlrover.python.master.main --platform local --port 7500 --node_num 1 --job_name job &
DLROVER_MASTER_ADDR=127.0.0.1:7500 "$0/dlrover-run" "$@" || status=$?
kill -9 $!
exit ${status:-0}
"""
LAUNCHER = [*_ISOLATED, _ISOLATE + _LAUNCH, _FOLDER / "bin"]


def why_unavailable():
    """Installs it the first time. None if it can run."""
    ready, commands = _FOLDER / ".ready", [[*_ISOLATED, _ISOLATE]]
    if not ready.exists():
        install = [_FOLDER / "bin" / "python", "-m", "pip", "install", "--quiet"]
        commands += [[sys.executable, "-m", "venv", _FOLDER], *(install + each for each in _NEEDS)]
    try:
        for command in commands:
            subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        return str(error)
    except subprocess.CalledProcessError as error:
        return error.stderr.strip().rpartition("\n")[2] or str(error)
    ready.touch()
    return None
