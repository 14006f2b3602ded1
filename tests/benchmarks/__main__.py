"""Runs the benchmarks named, or all, one after another. Each is a module `bench_NAME`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

known = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"no benchmark is called {', '.join(sorted(unknown))}; there are: {', '.join(known)}")

missed = []
for name in sys.argv[1:] or known:
    print(f"\n## {name}", flush=True)
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", f"tests.benchmarks.bench_{name}"]
        if subprocess.run(command, env=os.environ | {"NVRES_HOME": home}).returncode:
            missed.append(name)
sys.exit(f"\nfailed or missed a target: {', '.join(missed)}" if missed else 0)
