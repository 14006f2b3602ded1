"""Qualifies this machine for nvres: the demo, the benchmarks and the GPU tests, in one report.

Arguments after `--` go to pytest.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tests.gpu.kit import outcomes, probes
from tests.gpu.kit.parts import FAILED, NOT_RUN, PASSED, Part, Runner
from tests.gpu.kit.report import Report
from tests.support.zygote import ROOT

MINUTES = 8
LIMITS = {"machine": 45, "sharing": 40, "demo": 110, "overhead": 75, "snapshots": 55, "restart": 55}
"""Seconds, of `MINUTES`. The tests get what these parts leave."""
SHARES = {"timing": 5, "scores": 7, "scenarios": 10}
"""Of that time, for each group of tests. What one leaves goes to those after it."""
MOST_WORKERS = {"timing": 0, "scores": 4, "scenarios": 8}
LONG_TESTS = "tests/gpu/test_under_fire.py::test_fifty_faults_change_no_weight"
MINUTES_FOR_LONG_TESTS = 30
STEPS = ("demo", "overhead", "snapshots", "restart", *SHARES)
_SECONDS_TO_REPORT = 10
_FOREIGN = ("NVRES_", "SLURM_", "TORCHELASTIC_", "PET_", "PYTEST_", "MASTER_", "TEST_DEVICE")
_FOREIGN += ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class Plan:
    def __init__(self, given, scratch):
        self._given, self._scratch = given, scratch
        self._scale = max(1, given.minutes / MINUTES)
        self._is_brief = given.minutes < MINUTES_FOR_LONG_TESTS
        self.has_peers = True
        """Whether a job may have several NCCL ranks."""
        seconds = 60 * given.minutes - _SECONDS_TO_REPORT
        self.runner = Runner(seconds, scratch, ROOT, _environment(scratch, given.stand_in))
        self.report = Report({"Date": time.strftime("%Y-%m-%d %H:%M %Z")})
        if (version := ROOT / "VERSION").exists():
            self.report.facts["nvres"] = version.read_text()

    def carry_out(self):
        given, report = self._given, self.report
        if given.stand_in:
            report.notes.append("**A rehearsal on the stand-in. Nothing ran on a GPU.**")
        if given.only or given.pytest:
            chosen = " ".join([*given.only, *given.pytest])
            report.notes.append(f"Only a selection was asked for: `{chosen}`")
        self._save()
        if self._probe():
            steps = [step for step in STEPS if step in (given.only or STEPS)]
            for step in steps:
                if step in SHARES:
                    rest = sum(SHARES[later] for later in steps[steps.index(step) :])
                    self._test(step, self.runner.seconds_left * SHARES[step] / rest)
                else:
                    getattr(self, f"_{step}")()
            if SHARES.keys() & steps and not report.tests:
                report.parts.append(Part("Tests", NOT_RUN, "none was collected"))
        if pids := self.runner.survivors:
            report.parts.append(Part("Cleaning up", FAILED, f"SIGKILL did not end {pids}"))
        report.is_finished = True
        self._save()

    def _probe(self):
        report, module = self.report, probes.__name__
        part = self._run("Machine", [module, "machine"], self._limit("machine"))
        report.facts |= probes.told(part.output)
        self._add(replace(part, output=""))
        if report.facts.get("GPUs") == 0:
            report.notes.append("**torch finds no GPU.** To rehearse without one, pass --stand-in.")
        if part.outcome != PASSED:
            print(part.errors[-1000:], *report.notes[-1:], sep="\n", file=sys.stderr)
            return False
        part = self._run("Ranks on one GPU", [module, "sharing"], self._limit("sharing"))
        if self.runner.is_interrupted:
            self._add(part)
            return False
        works = part.outcome == PASSED
        answer = {PASSED: "work", FAILED: "do not work"}.get(part.outcome, "gave no result in time")
        backend = "stand-in" if self._given.stand_in else "NCCL"
        report.facts[f"Several {backend} ranks on one GPU"] = answer
        if works or report.facts["GPUs"] < probes.MOST_RANKS:
            self.has_peers = works
            self._add(part)
        return True

    def _demo(self):
        command = ["nvres_tui", "demo", "--headless", "--device=gpu", "--seconds=51"]
        command += [] if self.has_peers or self._given.stand_in else ["--backend=gloo"]
        site = f"{ROOT / 'tests/gpu/demo_site'}{os.pathsep}" * self._given.stand_in
        env = {"PYTHONPATH": site + os.environ.get("PYTHONPATH", str(ROOT))}
        part = self._run("Demo", command, self._limit("demo"), env)
        notes = [line for line in part.errors.splitlines(True) if "training on" in line]
        self._add(replace(part, output="".join(notes) + part.output), is_shown=True)

    def _overhead(self):
        limit = self._limit("overhead")
        command = ["tests.benchmarks.bench_gpu_overhead", f"--seconds={limit - 15}"]
        self._add(self._run("Overhead", command, limit), is_shown=True)

    def _snapshots(self):
        limit = self._limit("snapshots")
        command = ["tests.benchmarks.bench_gpu_snapshots", f"--seconds={limit - 30}"]
        self._add(self._run("Snapshots", command, limit), is_shown=True)

    def _restart(self):
        ranks = 2 if self.has_peers or self.report.facts["GPUs"] > 1 else 1
        command = ["tests.benchmarks.bench_gpu_restart", f"--ranks={ranks}"]
        command += [f"--rounds={round(5 * self._scale)}"]
        self._add(self._run("Restart", command, self._limit("restart")), is_shown=True)

    def _test(self, group, seconds):
        path = self._scratch / f"{group}.jsonl"
        workers = min(MOST_WORKERS[group], max(2, len(os.sched_getaffinity(0)) // 2))
        plugins = ["xdist", "timeout", "asyncio", "no:cacheprovider"]
        plugins += [outcomes.__name__]
        command = ["pytest", "tests/gpu", *(word for each in plugins for word in ("-p", each))]
        command += ["--ignore=tests/gpu/test_demo.py"]  # The demo is a part of its own.
        command += ["-m", ""]  # Also those that CI has no time for.
        command += ["--quiet", "--tb=short", "--continue-on-collection-errors"]
        command += [f"--basetemp={self._scratch / group}", f"--kit-outcomes={path}"]
        command += [f"--kit-group={group}", f"--numprocesses={workers}", "--dist=loadgroup"]
        command += [f"--deselect={LONG_TESTS}"] * self._is_brief
        if not self.has_peers:
            command += [f"--kit-most-ranks={self.report.facts['GPUs']}"]
        part = self._run(f"Tests: {group}", [*command, *self._given.pytest], seconds)
        tests = outcomes.read(path)
        self.report.tests += tests
        if self._is_brief and group == "scenarios":
            flag = f"`--minutes {MINUTES_FOR_LONG_TESTS}`"
            self.report.notes.append(f"The tests of 200 random faults are left out below {flag}.")
        if part.why == "exit code 5":  # The selection has none of this part's tests.
            return
        if failures := sum(test.outcome == FAILED for test in tests):
            part.output = ""  # Each failure is reported by itself.
            part.why = f"{failures} of {len(tests)}" if part.outcome == FAILED else part.why
        elif part.outcome == PASSED and (left := sum(test.outcome == NOT_RUN for test in tests)):
            part.outcome, part.why = NOT_RUN, f"{left} of {len(tests)}"
        self._add(part)

    def _limit(self, part):
        return LIMITS[part] * self._scale

    def _run(self, name, module, seconds, env=None):
        print(f"{name} ... ", end="", flush=True)
        part = self.runner.run(name, [sys.executable, "-m", *module], seconds, env)
        print(f"{part.outcome} after {part.seconds:.0f} s", flush=True)
        return part

    def _add(self, part, is_shown=False):
        self.report.parts.append(part)
        self.report.shown += [part] * is_shown
        self._save()

    def _save(self):
        self.report.write(self._given.out / "report.md")


def _environment(scratch, stand_in):
    """Without what would make a test part of the job, or the test run, that the kit is in."""
    env = {name: text for name, text in os.environ.items() if not name.startswith(_FOREIGN)}
    env |= {"TEST_DEVICE": "stand-in"} if stand_in else {}
    return env | {
        "NVRES_HOME": str(scratch / "home"),
        "TMPDIR": str(scratch),
        "HYPOTHESIS_STORAGE_DIRECTORY": str(scratch / "hypothesis"),
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for report.md")
    parser.add_argument("--stand-in", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--only", action="append", default=[], choices=STEPS, help="repeatable")
    parser.add_argument(
        "--minutes", type=float, default=MINUTES, help=f"for the whole run; {MINUTES} by default"
    )
    words = [*sys.argv[1:], "--"]
    given = parser.parse_args(words[: words.index("--")])
    given.pytest = words[words.index("--") + 1 : -1]
    if not 0.5 <= given.minutes <= 24 * 60:
        parser.error("--minutes takes a number from 0.5 to 1440")
    try:
        given.out.mkdir(parents=True, exist_ok=True)
        (given.out / "report.md").write_text("")
    except OSError as error:
        parser.error(f"cannot write a report in {given.out}: {error.strerror}")
    return given


def main():
    given = _arguments()
    signal.alarm(int(60 * given.minutes) - 2)  # In case a sick driver blocks even this process.
    with tempfile.TemporaryDirectory(prefix="kit", ignore_cleanup_errors=True) as scratch:
        plan = Plan(given, Path(scratch))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: setattr(plan.runner, "is_interrupted", True))
        plan.carry_out()
    print(f"{plan.report.verdict}; see {given.out / 'report.md'}")
    sys.exit(plan.report.verdict != PASSED)


if __name__ == "__main__":
    main()
