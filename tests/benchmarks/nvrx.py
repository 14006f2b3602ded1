"""An environment of its own for nvidia-resiliency-ext, which only benchmarks use."""

import subprocess
import sys

from tests.support.zygote import ROOT

_NEEDS = ["torch==2.13.0", "numpy", "psutil", "pyyaml", "defusedxml", "packaging", "nvidia-ml-py"]


def nvrx_python():
    folder = ROOT / ".venv-nvrx"
    python = folder / "bin" / "python"
    if not (folder / ".ready").exists():
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([*install, *_NEEDS], check=True)
        subprocess.run([*install, "--no-deps", "nvidia-resiliency-ext==0.4.1"], check=True)
        (folder / ".ready").touch()
    return python
