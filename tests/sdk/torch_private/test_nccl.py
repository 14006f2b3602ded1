"""A CPU build has no NCCL, so its back end is a double here. tests/gpu has the real one."""

import ast
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._inductor.config  # Its import sets a variable, which no test should count as ours.
import torch.distributed as dist

from nvres import log
from nvres.torch_private import nccl, nccl_environment
from nvres.torch_private.nccl_environment import PREFERRED, REQUIRED

TORCH = Path(torch.__file__).parent


class Backend:
    def __init__(self, abort):
        self.abort = abort


class Group:
    def __init__(self, backend):
        self._backend = backend

    def _get_backend(self, device):
        if self._backend is None or device.type != "cuda":
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self._backend


@pytest.fixture
def with_nccl(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Backend, raising=False)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 27, 5))
    for name in (*REQUIRED, *PREFERRED, "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def register(with_nccl, monkeypatch):
    def add(*backends):
        for backend in backends:
            monkeypatch.setitem(dist.distributed_c10d._world.pg_map, Group(backend), None)

    return add


def test_groups_that_wait_for_each_other_are_aborted_together(register):
    meeting = threading.Barrier(3, timeout=60)
    shared, debugged = Backend(meeting.wait), SimpleNamespace(wrapped_pg=Backend(meeting.wait))
    register(Backend(meeting.wait), shared, shared, debugged, None, SimpleNamespace(name="gloo"))
    assert len(nccl.backends()) == 3
    nccl.abort_all(120)
    assert len(dist.distributed_c10d._world.pg_map) == 6


def test_an_abort_that_hangs_times_out(register):
    release = threading.Event()
    register(Backend(release.wait))
    with pytest.raises(TimeoutError, match=r"1 of 1 NCCL groups did not abort in 0\.05 s"):
        nccl.abort_all(0.05)
    release.set()


def test_an_abort_that_fails_does_not_spare_the_others(register):
    aborted = threading.Event()
    register(Backend(lambda: 1 / 0), Backend(aborted.set))
    with pytest.raises(ZeroDivisionError):
        nccl.abort_all(120)
    assert aborted.is_set()


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_real_groups_of_other_back_ends_are_left_alone(with_nccl, backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert dist.group.WORLD in dist.distributed_c10d._world.pg_map
        assert nccl.backends() == []
        nccl.abort_all(0)
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("aborting", [False, True])
def test_destroying_groups_in_a_restart_aborts_them_first(with_nccl, monkeypatch, aborting):
    registered_at_abort, shutdown = [], dist.ProcessGroup.shutdown
    backend = Backend(lambda: registered_at_abort.append(dist.is_initialized()))
    monkeypatch.setattr(nccl, "backends", lambda: [backend])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with nccl.abort_before_shutdown(lambda: aborting):
        dist.destroy_process_group()
    assert registered_at_abort == ([True] if aborting else [])
    assert not dist.is_initialized()
    assert dist.ProcessGroup.shutdown == shutdown


def test_torch_still_has_what_is_used():
    stubs = ast.parse((TORCH / "_C/_distributed_c10d.pyi").read_text())
    classes = {node.name: ast.unparse(node) for node in stubs.body if hasattr(node, "name")}
    assert "def abort(self)" in classes["ProcessGroupNCCL"]
    assert "wrapped_pg" in classes["_ProcessGroupWrapper"]
    header = (TORCH / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp").read_text()
    for name in (*REQUIRED, *PREFERRED):
        assert f'"{name}"' in header or not name.startswith("TORCH_")


def test_the_environment_overrides_torchrun_respects_the_user_and_is_restored(
    with_nccl, monkeypatch
):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "1")
    before = dict(os.environ)
    restore = nccl_environment.prepare_environment()
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ["TORCH_NCCL_ENABLE_MONITORING"] == "0"
    assert os.environ["NCCL_NVLS_ENABLE"] == "1"
    restore()
    assert dict(os.environ) == before


def test_nothing_changes_without_nccl(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    before = dict(os.environ)
    restore = nccl_environment.prepare_environment()
    assert dict(os.environ) == before
    restore()


def test_a_version_known_to_break_is_named_once(with_nccl, monkeypatch):
    said = []
    monkeypatch.setattr(log, "_warned", set())
    monkeypatch.setattr(log.log, "warning", lambda _, message: said.append(message))
    nccl_environment.prepare_environment()()
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 3, "rc1"))
    nccl_environment.prepare_environment()()
    nccl_environment.prepare_environment()()
    [warning] = said
    assert "NCCL 2.28.3 can crash" in warning
    versions = [(2, 26, 1), (2, 26, 2), (2, 28, 2), (2, 28, 3), (2, 28, 8), (2, 28, 9)]
    broken = [version for version in versions if nccl_environment.version_problem(version)]
    assert broken == [(2, 26, 1), (2, 28, 3), (2, 28, 8)]


def test_the_docs_name_every_variable():
    page = (Path(__file__).parents[3] / "docs/gpus.md").read_text()
    for name, value in (REQUIRED | PREFERRED).items():
        assert f"| `{name}` | `{value}` |" in page
