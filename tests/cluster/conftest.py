import os
import shutil
import socket

import pytest

from tests.cluster.network import Network

_TOOLS = (
    "ip",
    "tc",
    "nft",
    "unshare",
    "nsenter",
    "munged",
    "slurmctld",
    "slurmd",
    "sbatch",
    "etcd",
)


@pytest.fixture(scope="session", autouse=True)
def _root_and_tools():
    """These tests run only when asked for by name, so they fail and do not skip."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.geteuid() != 0:
        pytest.exit("tests/cluster needs root", returncode=1)
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        packages = "iproute2 nftables util-linux munge slurmctld slurmd slurm-client etcd-server"
        pytest.exit(f"{', '.join(missing)} not found; install {packages}", returncode=1)


@pytest.fixture
def network(tmp_path):
    name = socket.gethostname()
    network = Network(4, tmp_path)
    yield network
    network.close()
    assert socket.gethostname() == name


@pytest.fixture
def hosts(network):
    return network.hosts
