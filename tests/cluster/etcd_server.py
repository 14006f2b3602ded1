"""A private etcd."""

import subprocess
from contextlib import contextmanager

from tests.support.ports import free_port
from tests.support.waiting import until


@contextmanager
def running_etcd(folder, host=None):
    """Gives its endpoint. It runs on that host of a `Network`, or else on loopback."""
    endpoint, log = f"{host.address if host else '127.0.0.1'}:{free_port()}", folder / "etcd.log"
    command = [
        *(host.enter if host else ()),
        *("etcd", "--enable-v2", f"--data-dir={folder / 'etcd'}"),
        f"--listen-client-urls=http://{endpoint}",
        f"--advertise-client-urls=http://{endpoint}",
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            until(lambda: "ready to serve client requests" in log.read_text(), log.read_text)
            yield endpoint
        finally:
            server.kill()
