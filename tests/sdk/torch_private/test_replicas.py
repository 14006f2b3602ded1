"""This fails when torch moves what the comparison of replicas stands on."""


def test_torch_is_as_the_comparison_expects_and_its_hooks_change_nothing(start_job):
    script = """
        import copy, io, pickle, warnings
        import torch, torch.distributed as dist
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        import nvres
        from nvres.torch_private import replicas

        def train():
            graphs = []

            def backend(graph, inputs):
                graphs.append(graph.code)
                return graph

            torch.compiler.reset()
            torch.manual_seed(0)
            network = torch.nn.Linear(2, 2)
            model = torch.nn.parallel.DistributedDataParallel(network)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            compiled = torch.compile(model, backend=backend)
            clip = torch.compile(
                lambda each: torch.nn.utils.clip_grad_value_(each, 0.1, foreach=False),
                backend=backend,
            )
            for _ in range(5):
                compiled(torch.randn(2, 2) + dist.get_rank()).sum().backward()
                clip(list(network.parameters()))
                optimizer.step()
            return model, (graphs, network.weight.tolist(), torch.rand(1).item())

        dist.init_process_group("gloo")
        _, unwatched = train()
        nvres.watch()
        model, watched = train()
        assert watched == unwatched
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.save(copy.deepcopy(model.module), io.BytesIO())
            torch.save(model.module, io.BytesIO())
        pickle.dumps(torch.nn.utils.clip_grad_norm_)

        assert [name for name, _ in replicas.averaged_parameters(model)] == ["weight", "bias"]
        assert replicas.keeps_in_step(model) and not replicas.has_comm_hook(model)
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        assert replicas.keeps_in_step(model) and replicas.has_comm_hook(model)
        model.join()
        assert not replicas.keeps_in_step(model)
        assert replicas.COMPARING.is_on and replicas.may_hook_gradients()
        dist.barrier()
    """
    job = start_job(script, ranks=2)
    assert job.wait() == [0, 0]
    assert " is off on torch" not in job.output
