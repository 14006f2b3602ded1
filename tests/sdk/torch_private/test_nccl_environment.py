"""The loaded NCCL's version, the variables that track its progress, and Inductor's launcher."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch._inductor import config

from nvres.torch_private import nccl, nccl_environment
from tests.sdk.torch_private.headers import c10d_headers

TORCH = Path(torch.__file__).parent
TRACKING = {name for names in nccl.TRACKING_DEFAULTS for name in names}
NCCL = "int ncclGetVersion(int *code) { *code = %d; return 0; }"
TORCH_CUDA = "int ncclGetVersion(int *); int ask(int *code) { return ncclGetVersion(code); }"
ASK = """
import ctypes, os, sys, torch
from nvres.torch_private import nccl_environment

torch.distributed.is_nccl_available = lambda: True
torch.cuda.nccl.version = lambda: (2, 27, 5)
for path in sys.argv[1:]:
    ctypes.CDLL(path, os.RTLD_LOCAL if "libtorch" in path else os.RTLD_GLOBAL)
print(nccl_environment.version())
"""


def library(path, source, *flags):
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run([*command, "-xnone", *flags], input=source, text=True, check=True)
    return path


@pytest.mark.skipif(torch.version.cuda is not None, reason="the real libraries are loaded")
@pytest.mark.parametrize(
    ("build", "expected"),
    [("shared", (2, 28, 3)), ("preloaded", (2, 8, 4)), ("static", (2, 27, 5))],
)
def test_the_version_is_that_of_the_nccl_which_torch_calls(start_job, tmp_path, build, expected):
    shared = library(tmp_path / "libnccl.so.2", NCCL % 22803)
    other = [] if build == "shared" else [library(tmp_path / "libother.so", NCCL % 2804)]
    if build == "static":
        source, flags = NCCL % 22705 + TORCH_CUDA, ["-fvisibility=hidden"]
    else:
        source, flags = TORCH_CUDA, [shared, f"-Wl,-rpath,{tmp_path}"]
    torch_cuda = library(tmp_path / "libtorch_cuda.so", source, *flags)
    job = start_job(ASK, ranks=1, args=[str(path) for path in (*other, torch_cuda)])
    assert job.wait() == [0]
    assert str(expected) in job.output


@pytest.mark.parametrize(
    ("version", "given", "added"),
    [
        ("2.11.0+cu130", {}, {"TORCH_NCCL_ENABLE_TIMING": "1", "TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.8.0", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.9.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {"TORCH_NCCL_ENABLE_TIMING": "1"}),
        ("2.9.0", {"NCCL_ENABLE_TIMING": "0", "TORCH_FR_BUFFER_SIZE": "5"}, {}),
    ],
)
def test_tracking_respects_the_user_and_graph_capture(monkeypatch, version, given, added):
    monkeypatch.setattr(torch, "__version__", version)
    with patch.dict(os.environ, given, clear=True):
        nccl.ask_for_progress()
        assert dict(os.environ) == given | added


def test_tracking_imports_no_torch():
    script = """
import os, sys
from nvres.torch_private.nccl import ask_for_progress
ask_for_progress()
print("torch" in sys.modules, "TORCH_NCCL_ENABLE_TIMING" in os.environ)
"""
    env = {name: value for name, value in os.environ.items() if name not in TRACKING}
    said = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert said.split() == ["False", str(torch.__version__ >= (2, 9))]


def test_torch_still_reads_what_is_set():
    text = c10d_headers("*NCCL*") + c10d_headers("FlightRecorder*")
    for preferred, old in nccl.TRACKING_DEFAULTS:
        assert f'{{"{preferred}","{old}"}}' in "".join(text.split())
    assert nccl_environment.STATIC_LAUNCHER_VARIABLE in (TORCH / "_inductor/config.py").read_text()
    heuristics = (TORCH / "_inductor/runtime/triton_heuristics.py").read_text()
    assert any(f"if not torch._inductor.config.{name}:" in heuristics for name in launcher_names())


def launcher_names():
    names = ("use_static_cuda_launcher", "use_static_triton_launcher")
    return [name for name in names if hasattr(config, name)]


def launcher_settings():
    """As this thread sees them, and as another does."""

    def read():
        return {getattr(config, name) for name in launcher_names()}

    with ThreadPoolExecutor(1) as pool:
        return read() | pool.submit(read).result()


@pytest.mark.parametrize("chosen", [False, True])
def test_the_static_launcher_is_off_on_every_thread_unless_chosen(monkeypatch, chosen):
    if chosen:
        monkeypatch.setenv(nccl_environment.STATIC_LAUNCHER_VARIABLE, "1")
    restore = nccl_environment.prepare_environment()
    during = launcher_settings()
    restore()
    assert (during, launcher_settings()) == ({chosen}, {True})


def test_the_static_launcher_is_off_when_inductor_was_not_yet_imported():
    script = """
import sys
from nvres.torch_private.nccl_environment import prepare_environment
assert "torch._inductor.config" not in sys.modules
restore = prepare_environment()
from torch._inductor import config
assert not config.use_static_cuda_launcher
restore()
assert config.use_static_cuda_launcher
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_docs_name_every_variable():
    page = (Path(__file__).parents[3] / "docs/gpus.md").read_text()
    assert nccl_environment.STATIC_LAUNCHER_VARIABLE in page
    for (name, _), value in nccl.TRACKING_DEFAULTS.items():
        assert f"| `{name}` | `{value}` |" in page
