"""A pytest plugin that picks a group of tests and writes down each outcome at once, and its reader.

Pytest's own reports are written at the end, which a part that is cut short never reaches.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.gpu.kit.parts import CUT_SHORT, FAILED, NOT_RUN, PASSED

SKIPPED = "skipped"
GROUPS = {
    # These measure short times, or the card's free memory.
    "timing": r"test_timing\.py|test_groups_are_aborted_and_made_again",
    "scores": r"test_scores\.py|test_profile\.py",
    "scenarios": "",
}
"""A test belongs to the first whose pattern is in its name."""
LONGEST = "test_under_fire.py"
NO_SHARING = "needs several NCCL ranks on one GPU"


@dataclass
class Outcome:
    test: str
    outcome: str = NOT_RUN
    why: str = "its part ended first"
    seconds: float = 0.0
    error: str = ""
    output: str = ""
    folder: str = ""


def read(path):
    tests = {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        news = json.loads(line)
        test = tests.setdefault(news["test"], Outcome(news["test"]))
        test.seconds += news.pop("seconds", 0)
        test.output += news.pop("output", "")
        if test.outcome != FAILED:
            vars(test).update(news)
    for test in tests.values():
        if test.outcome == CUT_SHORT and test.folder:
            logs = sorted(Path(test.folder).rglob("*.log"))
            ends = ((log, log.read_text(errors="replace").splitlines()[-10:]) for log in logs)
            test.output = "".join("\n".join([f"--- {log.name}", *end, ""]) for log, end in ends)
    return sorted(tests.values(), key=lambda test: test.test)


def pytest_addoption(parser):
    parser.addoption("--kit-outcomes", type=Path)
    parser.addoption("--kit-group", choices=GROUPS)
    parser.addoption("--kit-most-ranks", type=int, help="where ranks cannot share a card")


def pytest_configure(config):
    config.pluginmanager.register(_Writer(config))


def pytest_collection_modifyitems(config, items):
    def group(item):
        return next(name for name, pattern in GROUPS.items() if re.search(pattern, item.nodeid))

    items[:] = [item for item in items if group(item) == config.getoption("kit_group")]
    items.sort(key=lambda item: LONGEST not in item.nodeid)  # So that all workers end together.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test when it starts too large a job, unless it has said how many cards it needs."""
    most, zygote = item.config.getoption("kit_most_ranks"), item.funcargs.get("zygote")
    if not (most and zygote) or {"one_gpu", "two_gpus"} & item.funcargs.keys():
        return (yield)
    start = zygote.start

    def start_if_it_fits(argv, env, *others):
        launched = re.search(r"--nproc-per-node[= ](\d+)", " ".join(map(str, argv)))
        if int(launched[1] if launched else env.get("WORLD_SIZE", 1)) > most:
            pytest.skip(NO_SHARING)
        return start(argv, env, *others)

    with patch.object(zygote, "start", start_if_it_fits):
        return (yield)


class _Writer:
    def __init__(self, config):
        self._path = config.getoption("kit_outcomes")
        self._is_worker = hasattr(config, "workerinput")

    def _write(self, test, **news):
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps({"test": test, **news}).encode() + b"\n")

    def pytest_collection_finish(self, session):
        for item in session.items:
            self._write(item.nodeid)

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report.nodeid, outcome=FAILED, why="", error=report.longreprtext)

    def pytest_runtest_logstart(self, nodeid):
        if not self._is_worker:
            self._write(nodeid, outcome=CUT_SHORT, why="")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item):
        self._write(item.nodeid, folder=str(item.funcargs.get("tmp_path", "")))

    def pytest_runtest_logreport(self, report):
        if self._is_worker:
            return
        news = {"seconds": report.duration}
        if report.when == "teardown":
            news["output"] = report.capstdout + report.capstderr  # Of all three phases.
        if report.failed:
            news |= {"outcome": FAILED, "error": report.longreprtext}
        elif report.skipped:
            why = getattr(report, "wasxfail", None)
            why = report.longrepr[2].removeprefix("Skipped: ") if why is None else why
            news |= {"outcome": NOT_RUN if why == NO_SHARING else SKIPPED, "why": why}
        elif report.when == "call":
            news["outcome"] = PASSED
        self._write(report.nodeid, **news)
