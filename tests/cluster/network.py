"""Hosts made of namespaces, on a bridge in a namespace of its own. None of it has a name outside,
and it is all gone once its processes are."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_SUBNET = "192.0.2"  # Reserved for documentation.
_PARTITION = """
table inet partition {
    chain input { type filter hook input priority 0; iifname "eth0" drop; }
    chain output { type filter hook output priority 0; oifname "eth0" drop; }
}
"""


class Host:
    def __init__(self, name, number):
        self.name, self.address, self.env = name, f"{_SUBNET}.{number}", {}
        # `cat` holds the namespaces open until its input closes, at the latest with this process.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "could not make a namespace"
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=."]

    def run(self, *command, text=None):
        words = [*self.enter, *map(str, command)]
        env = os.environ | self.env
        done = subprocess.run(words, input=text, capture_output=True, text=True, env=env)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def nvres(self, *words):
        return self.run(Path(sys.executable).with_name("nvres"), *words)

    def status(self, *, may_fail=False):
        with suppress(*[AssertionError] * may_fail):
            return json.loads(self.nvres("status", "--json"))
        return {}

    def processes(self):
        ours, found = Path(f"/proc/{self.pid}/ns/net").readlink(), []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == ours:
                    found.append(process)
        return [process for process in found if process.pid != self.pid]

    def kill(self):
        """All at once, so that none of its processes can report the death of another."""
        processes = self.processes()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.Error):
                    action(process)

    def partition(self):
        self.run("nft", "-f", "-", text=_PARTITION)

    def heal(self):
        self.run("nft", "delete", "table", "inet", "partition")

    def throttle(self, rate):
        """Limits what it sends, as in "20mbit"."""
        limit = ["rate", rate, "burst", "32kb", "latency", "100ms"]
        self.run("tc", "qdisc", "add", "dev", "eth0", "root", "tbf", *limit)

    def close(self):
        self.kill()
        self._holder.communicate()


def on_host(host, env=None):
    """The arguments with which the `nvres_run` fixture starts a launcher there."""
    own = {"ON_HOST": str(host.pid), "GLOO_SOCKET_IFNAME": "eth0", "PET_LOCAL_ADDR": ""}
    return {"env": own | host.env | (env or {}), "entry": Path(__file__).with_name("on_host.py")}


class Network:
    def __init__(self, size, folder):
        self.switch = Host("switch", 254)
        self.hosts = [Host(f"node{number}", number) for number in range(1, size + 1)]
        names = folder / "hosts"
        lines = [f"{host.address} {host.name}" for host in self.hosts]
        names.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        self._ip(
            self.switch,
            "link add name switch up type bridge",
            "link set dev lo up",
            f"address add {self.switch.address}/24 dev switch",
        )
        for number, host in enumerate(self.hosts, 1):
            self._ip(
                self.switch,
                f"link add name port{number} type veth peer name eth0 netns {host.pid}",
                f"link set dev port{number} master switch up",
            )
            self._ip(
                host,
                "link set dev lo up",
                f"address add {host.address}/24 dev eth0",
                "link set dev eth0 up",
            )
            host.run("hostname", host.name)
        for host in (*self.hosts, self.switch):
            host.run("mount", "--bind", names, "/etc/hosts")

    def close(self):
        for host in (*self.hosts, self.switch):
            host.close()

    @staticmethod
    def _ip(host, *commands):
        host.run("ip", "-batch", "-", text=os.linesep.join([*commands, ""]))
