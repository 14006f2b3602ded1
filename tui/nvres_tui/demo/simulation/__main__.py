import argparse
import os
import signal
import sys
import time

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres_tui.demo.simulation import Cluster, Swarm

_SECONDS_TO_FINISH = 5.0


def _main() -> None:
    parser = argparse.ArgumentParser(description="Send simulated ranks to NVRES_COLLECTOR.")
    parser.add_argument("ranks", type=int)
    parser.add_argument("--step-seconds", type=float, default=0.5, help="with no straggler")
    given = parser.parse_args()
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    address = Address.parse(os.environ.get("NVRES_COLLECTOR", ""), "NVRES_COLLECTOR")
    cluster = Cluster(given.ranks, given.step_seconds)
    with Swarm(address, cluster, os.environ.get("NVRES_JOB", "simulation")) as swarm:
        swarm.run(until=lambda: bool(signals))
        swarm.finish()
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        swarm.run(until=lambda: time.monotonic() > deadline)


if __name__ == "__main__":
    try:
        _main()
    except NvresError as error:
        sys.exit(f"nvres: {error}")
