"""Thousands of synthetic ranks in one process, each with a real connection to a real collector.

`python -m nvres_tui.demo.simulation RANKS` runs them against NVRES_COLLECTOR until SIGTERM.
"""

from nvres_tui.demo.simulation.cluster import Cluster
from nvres_tui.demo.simulation.swarm import Swarm, reserve_descriptors

__all__ = ["Cluster", "Swarm", "reserve_descriptors"]
