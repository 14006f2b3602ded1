"""Packs `.gpu-kit/`: nvres, its tests, and all they need but torch and numpy."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.zygote import ROOT

MOST_BYTES = 50_000_000
ASSUMED = {"torch", "numpy"}
FOR_TESTS = ["hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
NEWEST_GLIBC = 28
"""The 2.28 that torch's own wheels need."""


def install(site, python, machine):
    """In the versions that are installed here, which are those that the tests have passed with."""
    needs = (Requirement(text) for text in metadata.requires("nvres"))
    names = [need.name for need in needs if not need.marker and need.name not in ASSUMED]
    platforms = [f"manylinux_2_{minor}" for minor in range(NEWEST_GLIBC, 4, -1)] + ["manylinux2014"]
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    into = [*pip, "install", "--target", site, "--no-compile", "--only-binary=:all:"]
    into += [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in platforms)]
    into += ["--no-warn-conflicts", "--root-user-action=ignore"]
    with tempfile.TemporaryDirectory() as scratch:
        pins = Path(scratch, "pins.txt")
        pins.write_text("".join(f"{d.name}=={d.version}\n" for d in metadata.distributions()))
        subprocess.run([*into, "--constraint", pins, *names, *FOR_TESTS], check=True)
        shutil.rmtree(site / "bin")  # Their first lines name this machine's Python.
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, ROOT], check=True)
        shutil.unpack_archive(next(Path(scratch).glob("*.whl")), site, "zip")


def copy_sources(kit):
    shutil.copytree(ROOT / "tests", kit / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    # Without it, any installed package that is also called `tests` would come first.
    (kit / "tests" / "__init__.py").touch()
    for source, name in {
        "pyproject.toml": "pyproject.toml",
        "LICENSE": "LICENSE",
        "docs/gpu-kit.md": "README.md",
        "tests/gpu/kit/run.py": "run",
    }.items():
        shutil.copy(ROOT / source, kit / name)
    (kit / "run").chmod(0o755)


def revision():
    if not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="of the machine that is to run the kit")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"))
    given, kit = parser.parse_args(), ROOT / ".gpu-kit"
    shutil.rmtree(kit, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "kit")
        install(draft / "site", given.python, given.machine)
        copy_sources(draft)
        (draft / "TARGET").write_text(f"{given.python} {given.machine}\n")
        (draft / "VERSION").write_text(f"{metadata.version('nvres')} {revision()}\n")
        size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
        if size >= MOST_BYTES:
            sys.exit(f"the kit would take {size / 1e6:.1f} MB, and may take {MOST_BYTES / 1e6:g}")
        shutil.move(draft, kit)
    print(f"{kit.name}/ takes {size / 1e6:.1f} MB; on a machine with a GPU, `{kit.name}/run OUT`")


if __name__ == "__main__":
    main()
