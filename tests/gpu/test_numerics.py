"""NaN and replicas that differ, on a device whose answers come late."""

import textwrap

from tests.support.numbers_job import FAULT, SCRIPT, findings

CASES = {
    "bad_input": [("input", (1,))],
    "bad_gradient": [("gradient", (1,))],
    "bad_weight": [("weights", (1,))],
    "bad_after_a_skip": [("loss", (1,))],
    "bad_everywhere": [("loss", ())],
    "flipped_bit": [("changed", (2,))],
    "noticed_nan": [],
}


def test_each_fault_has_its_cause_and_culprit(start_job):
    job = start_job(SCRIPT, ranks=3, args=["--device", *CASES])
    assert job.wait(240) == [0] * 3
    assert " is off on torch" not in job.output
    found = {case: findings(job, case) for case in CASES}
    assert {case: [(e.reason, e.ranks) for e in each] for case, each in found.items()} == CASES
    assert f" at step {FAULT} " in found["bad_gradient"][0].summary


def test_nothing_waits_for_the_device_or_joins_a_captured_graph(start_job):
    script = """
        import torch, torch.distributed as dist
        from tests.gpu import ON_STAND_IN
        from tests.gpu.device import BACKEND, Graph, gpu, own_device, running_ahead, work_for
        import nvres

        device = own_device()
        dist.init_process_group(BACKEND)
        inputs = torch.ones(2, 2, device=device)

        def captured_kernels():
            layer, graph = torch.nn.Linear(2, 2).to(device), Graph()
            optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
            with gpu.graph(graph):
                layer(inputs).sum().backward()
                optimizer.step()
            return len(graph.kernels)

        unwatched = ON_STAND_IN and captured_kernels()
        nvres.watch()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
        model, optimizer = running_ahead(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(12):
            if step == 2 and ON_STAND_IN:  # DDP has rebuilt its buckets, which waits.
                before = gpu.current_stream().synchronizations
            elif step == 2:
                gpu.set_sync_debug_mode("error")
            work_for(0.02)
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
        if ON_STAND_IN:
            assert gpu.current_stream().synchronizations == before
            assert captured_kernels() == unwatched
        else:
            gpu.set_sync_debug_mode("default")
        gpu.synchronize()
    """
    job = start_job(textwrap.dedent(script), ranks=2)
    assert job.wait() == [0, 0]
    assert " is off on torch" not in job.output
