"""Find a slow rank from inside the job, with `straggler.Detector`. It needs no GPU and no data.

python examples/detector.py --ranks 4 --slow-rank 2
torchrun --nproc-per-node 4 examples/detector.py
"""

import argparse
import os
import time
import uuid

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.launcher import LaunchConfig, elastic_launch

from nvres.straggler import Detector


def train(options):
    Detector.initialize(report_time_interval=options.interval)

    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for _ in range(options.steps):
        inputs = torch.randn(256, 256, device=device)
        labels = inputs[:, :10].argmax(dim=1)
        # Backward is left out: it waits for the slowest rank, so it takes the others longest.
        with Detector.detection_section("forward"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            if dist.get_rank() == options.slow_rank:
                time.sleep(0.05)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        show(Detector.generate_report_if_interval_elapsed())

    Detector.shutdown()
    del model  # DDP that outlives its group can deadlock when it is freed.
    dist.destroy_process_group()


def show(report):
    if report is None:
        return
    scores = report.section_relative_perf_scores["forward"]
    print("forward:", "  ".join(f"rank {rank} {score:.2f}" for rank, score in scores.items()))
    stragglers = report.identify_stragglers(section_rel_threshold=0.5)
    for straggler in stragglers["straggler_sections_relative"].get("forward", ()):
        print(f"  straggler: rank {straggler.rank} on {straggler.node}")
    for finding in report.findings:
        print(f"  finding: {finding.summary}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, help="to start, if not under a launcher")
    parser.add_argument("--slow-rank", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--interval", type=float, default=2, help="seconds between reports")
    options = parser.parse_args()
    if "RANK" in os.environ:
        train(options)
    else:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=options.ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="localhost:0",
            max_restarts=0,
        )
        elastic_launch(config, train)(options)


if __name__ == "__main__":
    main()
