import subprocess
import sys

import torch

from nvres.rank import versions
from nvres.torch_private import nccl_environment


def test_nothing_is_imported_for_its_version():
    script = """
import sys
from nvres.rank.versions import loaded_versions
before = set(sys.modules)
assert {"python", "nvres"} <= dict(loaded_versions()).keys() <= {"python", "nvres", "driver"}
assert set(sys.modules) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_gpu_host_has_three_more_and_one_that_cannot_be_read_is_left_out(monkeypatch, tmp_path):
    (driver := tmp_path / "version").write_text("560.35.03\n")
    monkeypatch.setattr(versions, "_DRIVER", driver)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(nccl_environment, "version", lambda: (2, 27, 5))
    found = dict(versions.loaded_versions())
    assert (found["driver"], found["cuda"], found["nccl"]) == ("560.35.03", "12.8", "2.27.5")
    assert type(found["torch"]) is str  # Torch's own class of strings can't be sent.
    monkeypatch.setattr(nccl_environment, "version", lambda: 1 / 0)
    assert found.keys() - dict(versions.loaded_versions()).keys() == {"nccl"}
