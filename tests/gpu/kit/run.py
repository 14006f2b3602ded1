#!/usr/bin/env python3
"""The kit's entry point, which is packed as `run`. Any Python 3 must be able to parse it."""

import os
import platform
import sys
from pathlib import Path

kit = Path(__file__).resolve().parent
version, machine = (kit / "TARGET").read_text().split()
found = ".".join(platform.python_version_tuple()[:2])
if (found, platform.machine()) != (version, machine):
    sys.exit(
        f"this kit is for Python {version} on {machine}, and {sys.executable} is {found} on "
        f"{platform.machine()}; start it as `/path/to/python{version} {sys.argv[0]} OUT`, or pack "
        f"another with `make gpu-kit KIT_FLAGS='--python {found} --machine {platform.machine()}'`"
    )

sys.path[:1] = folders = [str(kit), str(kit / "site")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))

from tests.gpu.kit.plan import main  # noqa: E402

main()
