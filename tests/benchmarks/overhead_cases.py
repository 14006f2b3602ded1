"""One case of `bench_overhead` in a process of its own: a line in, a round's figure out.

NVRx's interpreter runs this file too, so nothing is imported until a case needs it.
"""

import sys
import time
from unittest.mock import MagicMock

SECTIONS_PER_STEP = 100
LAYERS = 150


def per_section(section, step=lambda: None):
    def one_round():
        began = time.thread_time()
        for _ in range(50):
            for _ in range(SECTIONS_PER_STEP):
                with section("work"):
                    pass
            step()
        return (time.thread_time() - began) / (50 * SECTIONS_PER_STEP)

    return one_round


def connected():
    import nvres
    from nvres.rank.runtime import get_runtime
    from tests.support.waiting import until

    nvres.init()
    with nvres.section("work"):
        until(lambda: get_runtime().link.connected)
    return nvres


def bare():
    class Bare:
        __slots__ = ("began", "seconds")

        def __enter__(self):
            self.began = time.perf_counter()

        def __exit__(self, kind, error, traceback):
            self.seconds = time.perf_counter() - self.began

    timers = {"work": Bare()}
    return per_section(lambda name: timers[name])


def stepped():
    nvres = connected()
    return per_section(nvres.section, nvres.step)


def unstepped():
    return per_section(connected().section)


def detector():
    detector = connected().straggler.Detector
    detector.initialize()
    return per_section(detector.detection_section)


def nvrx():
    import torch

    class Profiler:
        def __init__(self, *args, **kwargs):
            pass

        def start(self):
            pass

        initialize = shutdown = stop = reset = start

    sys.modules["nvrx_cupti_module"] = MagicMock(CuptiProfiler=Profiler)
    torch.cuda.synchronize = lambda: None
    from nvidia_resiliency_ext.straggler import Detector

    Detector.initialize()
    return per_section(Detector.detection_section)


def unwatched():
    import torch

    torch.set_num_threads(1)
    distributed, nn = torch.distributed, torch.nn
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    layers = nn.Sequential(nn.Linear(4, 4), *(nn.Identity() for _ in range(LAYERS)))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loader = torch.utils.data.DataLoader(torch.ones(40, 4))

    def one_round():
        began = time.thread_time()
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        return (time.thread_time() - began) / len(loader)

    return one_round


def watched():
    connected().watch()
    return unwatched()


def watched_with_peer():
    """A rank that believes that it has a peer also looks at gradients, and takes checksums."""
    import torch

    from nvres.torch_private import replicas

    replicas.world_size = lambda: 2
    torch.distributed.get_process_group_ranks = lambda group: [0, 1]
    return watched()


def background():
    """The share of a core used by all threads but the training one, at 100 steps a second."""
    nvres = connected()

    def one_round():
        began, others = time.monotonic(), time.process_time() - time.thread_time()
        while time.monotonic() < began + 4:
            for name in ("data", "forward", "backward", "optimizer", "collectives"):
                with nvres.section(name):
                    pass
            time.sleep(0.01)
            nvres.step(work=1, loss=1.0)
        return (time.process_time() - time.thread_time() - others) / (time.monotonic() - began)

    return one_round


if __name__ == "__main__":
    case = globals()[sys.argv[1]]()
    for _ in sys.stdin:
        print(case(), flush=True)
