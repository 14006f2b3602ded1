"""Ray Train on a cluster of its own, with the manual's one line."""

import os
import sys

import ray
import ray.train.torch


def train():
    import torch

    import trouble

    model = torch.nn.Linear(4, 1)
    model.register_forward_hook(trouble.disturb)
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters())
    while not trouble.is_over():
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()


ray.init(
    "local",
    num_cpus=4,
    include_dashboard=False,
    _node_ip_address="127.0.0.1",
    runtime_env={"worker_process_setup_hook": "nvres.attach"},
)
failures = ray.train.FailureConfig(max_failures=int(sys.argv[1]))
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig("on-ray", os.environ["TROUBLE_FOLDER"], failure_config=failures),
).fit()
