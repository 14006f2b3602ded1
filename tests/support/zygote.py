"""Starts real rank processes in milliseconds, by forking one that has already imported torch."""

import atexit
import gc
import json
import os
import runpy
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


def search_path():
    """For a child's PYTHONPATH. Ours may be how nvres and its dependencies are found."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


class Zygote:
    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            text=True,
        )
        self._lock = threading.Lock()

    def start(self, argv, env, log, cwd):
        """Returns the pid. The exit code appears in the file `log` + ".code"."""
        request = {"argv": list(map(str, argv)), "env": env, "log": str(log), "cwd": str(cwd)}
        with self._lock:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            return int(self._server.stdout.readline())

    def close(self):
        self._server.communicate()


def _serve():
    """Returns in each child, with its request."""
    logs = {}
    while True:
        # By polling, since conda's Python has no pidfd_open.
        while logs and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            log = logs.pop(ended[0])
            Path(f"{log}.part").write_text(str(os.waitstatus_to_exitcode(ended[1])))
            Path(f"{log}.part").rename(f"{log}.code")
        if not select.select([0], [], [], 0.01 if logs else None)[0]:
            continue
        if not (line := sys.stdin.readline()):
            os._exit(0)
        if not (pid := os.fork()):
            return json.loads(line)
        logs[pid] = json.loads(line)["log"]
        print(pid, flush=True)


def _is_gloo_at_work():
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes():
                return True
    return False


def _let_gloo_finish():
    """torch aborts if a thread of gloo's frees its last tensors after Python has begun to end."""
    while _is_gloo_at_work():
        time.sleep(0.001)


def _become(request):
    atexit.register(_let_gloo_finish)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    sys.path[:1] = [str(Path(sys.argv[0]).parent), str(ROOT)]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    import torch
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp

    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()
    _become(_serve())
