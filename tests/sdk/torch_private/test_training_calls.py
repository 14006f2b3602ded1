"""These fail when torch moves what `watch()` stands on. Its behaviour is tested in timing/."""


def test_torch_is_as_the_hooks_expect(start_job):
    script = """
        import importlib, inspect, pytest
        import torch, torch._dynamo.compiled_autograd, torch._dynamo.variables.nn_module
        from nvres.torch_private import dynamo, training_calls as calls

        assert inspect.getsource(torch.nn.Module.__call__).split("#")[0].split() == '''
            def _wrapped_call_impl(self, *args, **kwargs):
                if self._compiled_call_impl is not None:
                    return self._compiled_call_impl(*args, **kwargs)
        '''.split()
        assert torch.nn.Module.__call__.__code__.co_names == ("_compiled_call_impl", "_call_impl")
        stock = torch._dynamo.variables.nn_module.unpatched_nn_module_call
        assert stock is torch.nn.Module.__call__
        assert torch._dynamo.compiled_autograd.compiled_autograd_enabled is False
        for module, owners in calls.WAITING_METHODS.items():
            for owner, names in owners.items():
                assert set(names) <= set(vars(getattr(importlib.import_module(module), owner)))

        class Seen(BaseException):
            pass

        class Hook:
            def before(self, args, kwargs):
                raise Seen

        calls.hook_collectives(Hook(), calls.COLLECTIVES + calls.TRANSFERS)
        unseen = []
        newer = {"all_gather_single", "reduce_scatter_single"} - set(dir(torch.distributed))
        for name in {*calls.COLLECTIVES, *calls.TRANSFERS} - newer:
            function = getattr(torch.distributed, name)
            try:
                function(None, None)
            except Seen:
                continue
            except Exception:
                unseen.append(name)
        assert not unseen, unseen

        from torch.distributed import _functional_collectives as functional, pipelining

        operator = torch.ops._c10d_functional.wait_tensor
        known = {operator: 1, operator.default: 2}
        calls.hook_functional_waits(Hook())
        calls.hook_work(Hook())
        calls.hook_pipeline_stages(Hook())
        assert (known[operator], known[operator.default]) == (1, 2)
        for function in (
            functional.wait_tensor,
            operator.default,
            torch.distributed.Work.wait,
            pipelining.PipelineStage.forward_one_chunk,
        ):
            with pytest.raises(Seen):
                function(None)

        graphs = []

        @dynamo.never_compiled(nor_callees=True)
        def exempt(x):
            return (lambda: x + 1)()

        @dynamo.traced_as(lambda x: x * 3)
        def replaced(x):
            return x

        compiled = torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        assert (compiled(exempt)(torch.ones(1)), graphs) == (2, [])
        assert compiled(lambda x: replaced(x))(torch.ones(1)) == 3
    """
    assert start_job(script, ranks=1).wait() == [0]
