"""Builds guard.cpp once for each torch, and has torch use it."""

import ctypes
import os
import subprocess
import zlib
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
TORCH = Path(torch.__file__).parent


def install():
    key = zlib.crc32(SOURCE.read_bytes() + f"{TORCH}{torch.__version__}".encode())
    library = SOURCE.with_name("__pycache__") / f"guard-{key:08x}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        flags = ["-shared", "-fPIC", "-std=c++20", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
        subprocess.run(["c++", *flags, SOURCE, "-lc10", "-o", draft], check=True)
        draft.replace(library)
    ctypes.CDLL(str(library)).install()
