"""What snapshots add to a transformer's step of about 0.3 s, on the device's clock.

One process takes turns between a `Resume` without snapshots, one with the default budget, and one
with a snapshot in each step. A turn of the second lasts two of its intervals, and each turn is
compared with the mean of the turns without snapshots before and after it. Getting and pinning the
memory, which happens once, is timed apart.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from statistics import median

from tests.benchmarks.gpu_choice import choose_device
from tests.benchmarks.targets import Targets
from tests.support.zygote import ROOT

STEP_SECONDS, LEAST_STEPS, MOST_STEPS = 0.3, 4, 40
CASES = {"off": "0", "default": "", "each": "1"}


def measure(deadline):
    import torch
    import torch.distributed as dist

    import nvres
    from tests.benchmarks.gpu_overhead_worker import LENGTH, WORDS, Transformer
    from tests.gpu import ON_STAND_IN
    from tests.gpu.device import BACKEND, gpu, own_device

    device, batch = own_device(), 32
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
    with device:
        model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    text, resumes = torch.randint(WORDS, (256, LENGTH + 1)).to(device), {}
    for case, every in CASES.items():
        os.environ["NVRES_SNAPSHOT_EVERY"] = every
        resumes[case] = nvres.Resume(None, undo=False, **{case: model}, optimizer=optimizer)
        resumes[case].restore()

    def turn(case, steps):
        """The seconds of a step, and of the turn. Its first step is left out of the former."""
        events, began = [], time.monotonic()
        for _ in resumes[case].steps(resumes[case].step + steps + 1):
            with torch.autocast("cuda", torch.bfloat16, enabled=not ON_STAND_IN):
                loss = model(text[:batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            events.append(gpu.Event(enable_timing=True))
            events[-1].record()
        gpu.synchronize()
        return events[0].elapsed_time(events[-1]) / 1000 / steps, time.monotonic() - began

    for _ in range(2):
        batch = min(len(text), max(1, round(batch * STEP_SECONDS / turn("off", 1)[0])))
    first = {case: turn(case, LEAST_STEPS)[1] for case in CASES}
    writer, rounds = resumes["default"]._attempt._snapshots, []
    while time.monotonic() < deadline or not rounds:
        every = writer.schedule.every
        steps = {"default": every * max(1, min(2, MOST_STEPS // every))}
        order = ("off", "default", "off", "each", "off")
        rounds.append([turn(case, steps.get(case, LEAST_STEPS))[0] for case in order])
    buffers = [each.memory for each in writer._pool._buffers]
    return {
        "rounds": rounds,
        "every": writer.schedule.every,
        "bytes": len(buffers[0]),
        "is_pinned": None if ON_STAND_IN else all(each.is_pinned() for each in buffers),
        "setup": first["default"] - first["off"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="start no round after this")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        from nvres.inprocess import Wrapper
        from nvres.inprocess.initialize import RetryController

        once = Wrapper(initialize=RetryController(1), soft_timeout=600, hard_timeout=700)
        print("\nANSWER", json.dumps(once(measure)(time.monotonic() + given.seconds)))
        return
    with Targets() as targets:
        judge = choose_device(targets)
        command = [sys.executable, "-m", __spec__.name, "--worker", f"--seconds={given.seconds}"]
        env = os.environ | {
            "RANK": "0",
            "LOCAL_RANK": "0",
            "WORLD_SIZE": "1",
            "OMP_NUM_THREADS": "1",
        }
        said = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
        found = json.loads(said.rpartition("\nANSWER")[2].partition("\n")[0])
        rounds = found["rounds"]
        targets.note("a step without snapshots", f"{1e3 * median(r[0] for r in rounds):.0f} ms")
        targets.note("a snapshot", f"{found['bytes'] / 1e6:.3g} MB")
        targets.note("getting the memory, once", f"{found['setup']:.2f} s")
        if found["is_pinned"] is not None:
            targets.at_least("its memory is pinned", int(found["is_pinned"]), 1)
        default, each = (
            [100 * (2 * r[n] / (r[n - 1] + r[n + 1]) - 1) for r in rounds] for n in (1, 3)
        )
        judge(f"snapshots every {found['every']} steps add, median", median(default), 2, "%")
        targets.note(f"  worst of {len(rounds)} rounds", f"{max(default):.2f}%")
        targets.note(
            "a snapshot in each step adds", f"{median(each):.1f}%, at worst {max(each):.1f}%"
        )


if __name__ == "__main__":
    main()
