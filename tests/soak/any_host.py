"""Two hosts that train and a spare, of which any may be killed or cut off, also the collector's."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from nvres.wire.keys import load_keys
from tests.cluster.etcd_server import running_etcd
from tests.cluster.network import Network
from tests.support.waiting import until

NODE_TIMEOUT = 6


class AnyHost:
    """`launch(flags, host)` starts a launcher that writes to the file `log`."""

    def __init__(self, launch, store, size=2):
        self._launch, self._launchers, self._cleanup = launch, {}, ExitStack()
        network = Network(size + 1, Path.cwd())
        self._cleanup.callback(network.close)
        self._hosts, meeting = network.hosts, ["c10d", "node1:29400"]
        if store == "etcd":
            meeting = (
                "etcd-v2",
                self._cleanup.enter_context(running_etcd(Path.cwd(), network.switch)),
            )
            for host in self._hosts:
                host.env = {
                    "NVRES_HOME": str(Path.cwd() / host.name),
                    "NVRES_KEY": load_keys().text,
                }
        self._flags = [f"--nnodes={size}", f"--node-timeout={NODE_TIMEOUT}", "--rdzv-id=job"]
        self._flags += [f"--rdzv-backend={meeting[0]}", f"--rdzv-endpoint={meeting[1]}"]
        for host in self._hosts[:size]:
            self._start(host)
        self.spare = self._hosts[0]
        until(lambda: self.status().get("step"), "the first step")
        self._await_spare(self._hosts[size], self._start)

    @property
    def launcher(self):
        return self._launchers[self.spare]

    def status(self):
        return self.spare.status(may_fail=True)

    def lose(self, is_collectors, is_cut, has_recovered):
        """Loses a host that trains, which then becomes the spare.

        Returns whether it had the collector, which may be the spare's instead, and the seconds
        until `has_recovered(spare)`.
        """
        trainers = {host: _has_collector(host) for host in self._hosts if host is not self.spare}
        lost = min(trainers, key=lambda host: trainers[host] != is_collectors)
        lost.partition() if is_cut else lost.kill()
        began = time.monotonic()
        until(lambda: has_recovered(self.spare), "the spare")
        seconds = time.monotonic() - began
        self._await_spare(lost, type(lost).heal if is_cut else self._start)
        return trainers[lost], seconds

    def close(self):
        self._cleanup.close()

    def _start(self, host):
        if host in self._launchers:
            self._launchers[host].wait()
        self._launchers[host] = self._launch(self._flags, host)

    def _await_spare(self, host, bring):
        def spares():
            return Path("log").read_text().count("stands by as a spare")

        before = spares()
        bring(host)
        until(lambda: spares() > before, "a spare")
        self.spare = host


def _has_collector(host):
    for process in host.processes():
        with suppress(psutil.Error):
            if "nvres_collector" in process.cmdline():
                return True
    return False
