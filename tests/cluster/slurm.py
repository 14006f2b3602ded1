"""A real Slurm of one node on 127.0.0.1, with its own configuration, key, ports and folders."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.ports import free_port
from tests.support.waiting import until
from tests.support.zygote import ROOT

_CONFIGURATION = """
ClusterName=nvres
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=localhost Default=YES State=UP
"""


class Slurm:
    def __init__(self):
        self._daemons = []
        self._folder = folder = Path(tempfile.mkdtemp())  # Short, for the sake of its sockets.
        self._host = socket.gethostname().partition(".")[0]
        for name in ("state", "spool"):
            (folder / name).mkdir()
        ports = {"controller_port": free_port(), "node_port": free_port()}
        text = _CONFIGURATION.format(host=self._host, folder=folder, **ports)
        (folder / "slurm.conf").write_text(text)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def start(self):
        folder = self._folder
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, self._logs)
        self._serve("slurmctld", "-D")
        self._serve("slurmd", "-D", "-N", "localhost")
        until(lambda: "idle" in self.run("sinfo", "-h", "-o", "%t", check=False), self._logs)

    def environment(self, **more):
        return {
            **os.environ,
            "SLURM_CONF": str(self._folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": "lo",
            **more,
        }

    def run(self, *command, check=True):
        done = subprocess.run(command, env=self.environment(), capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def close(self):
        if len(self._daemons) == 3:
            self.run("scancel", "--signal=KILL", "--full", "--partition=all", check=False)
            until(lambda: not self.run("squeue", "-h", check=False), self._logs)
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(self._folder)

    def _serve(self, *command):
        with (self._folder / f"{command[0]}.out").open("w") as log:
            environment = self.environment()
            self._daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def _logs(self):
        logs = (path.read_text()[-2000:] for path in self._folder.glob("*.out"))
        return "Slurm, which said:\n" + "\n".join(logs)
