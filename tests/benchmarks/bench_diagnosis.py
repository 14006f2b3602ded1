"""How often nvres names a fault's kind, culprit and line, and how soon.

    python -m tests.benchmarks.bench_diagnosis [--seed N] [--rounds N] [SCENARIO ...]

Each scenario of tests/incidents is a plain torch job of four ranks over gloo, under `nvres-run` at
its default settings. The seed chooses the rank and the step of the fault. `nvres status` is asked
four times a second, and times run from the start of the fault. A hang's or a death's kind is right
only with its reason. A line counts where the script marks one.

Where all ranks can write their flight recorders, torch's `torchfrtrace` and `nvres explain` read
the same dumps, to which the job adds the list of groups that gloo leaves out and torch needs.
Torch's culprits are the ranks that it prints as missing or as culprits.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nvres.wire import flight_recorder
from nvres_collector.diagnosis.hangs import explain_recordings
from tests.benchmarks.targets import Targets
from tests.incidents.scenarios import SCENARIOS
from tests.incidents.trials import run_trial
from tests.support.cli import nvres
from tests.support.dumps import layout_dump

MANY_RANKS = 16_384


def torchs_culprits(folder):
    """None if the analyser fails."""
    command = [Path(sys.executable).with_name("torchfrtrace"), folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    named = re.findall(r"missing ranks: \{[\d, ]+|Culprit rank \d+", done.stdout + done.stderr)
    return None if done.returncode else sorted(set(map(int, re.findall(r"\d+", " ".join(named)))))


def our_culprits(folder):
    code, out, _ = nvres("explain", str(folder), "--json")
    return (
        None if code else [rank for each in json.loads(out)["findings"] for rank in each["ranks"]]
    )


ANALYSERS = {"nvres explain": our_culprits, "torchfrtrace": torchs_culprits}


def try_one(name, seed):
    """The trial, and whom each analyser names from its dumps."""
    with tempfile.TemporaryDirectory() as folder:
        trial = run_trial(name, seed, Path(folder))
        has_dumps = trial.dumps.exists()
        named = {tool: read(trial.dumps) for tool, read in ANALYSERS.items() if has_dumps}
    after = f" after {trial.seconds:.1f} s" if trial.finding else ""
    verdict = f"WRONG ({', '.join(trial.mistakes)})" if trial.mistakes else "right"
    others = "".join(f"; {tool} names {ranks}" for tool, ranks in named.items())
    print(f"       {name}, rank {trial.rank}, step {trial.step}: {verdict}{after}{others}")
    if trial.mistakes:
        print("\n".join(f"           {line}" for line in str(trial).split("\n")))
    sys.stdout.flush()
    return trial, named


def judge_answers(targets, trials):
    faulty = [trial for trial in trials if trial.scenario.kind]
    shares = {
        "kind": [trial.is_kind_right for trial in faulty],
        "culprit": [trial.is_culprit_right for trial in faulty],
        "line": [trial.is_line_right for trial in faulty if trial.scenario.line],
        "all three": [not trial.mistakes for trial in faulty],
    }
    for what, right in shares.items():
        if right:
            what = f"{what} right in {sum(right)} of {len(right)} faults"
            targets.at_least(what, 100 * statistics.mean(right), 95, "%")
    blaming = sum(bool(trial.innocents) for trial in trials)
    targets.at_most(f"runs that name an innocent rank, of {len(trials)}", blaming, 0)
    if healthy := [bool(trial.seen) for trial in trials if not trial.scenario.kind]:
        targets.at_most(f"healthy runs with a finding, of {len(healthy)}", sum(healthy), 0)


def judge_times(targets, trials):
    times = {}
    for trial in trials:
        if trial.finding:
            times.setdefault(trial.scenario.kind, []).append(trial.seconds)
    for kind, seconds in times.items():
        figures = f"median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s"
        targets.note(f"time to find {kind}", f"{figures} of {len(seconds)}")
    if "hang" in times:
        targets.at_most("time to explain a hang, worst", max(times["hang"]), 15, " s")


def compare_analysers(targets, results):
    for tool in ANALYSERS:
        if answers := [(named[tool], trial.culprits) for trial, named in results if named]:
            right = sum(ranks == culprits for ranks, culprits in answers)
            innocent = sum(bool(set(ranks or ()) - set(culprits)) for ranks, culprits in answers)
            failed = sum(ranks is None for ranks, _ in answers)
            targets.note(
                f"{tool} on the dumps of {len(answers)} hangs",
                f"{right} right, {innocent} with an innocent rank, {failed} failed to run",
            )


def judge_matching(targets):
    culprit = MANY_RANKS // 3
    recordings = {
        rank: flight_recorder.parse(layout_dump(rank, MANY_RANKS, culprit))
        for rank in range(MANY_RANKS)
    }
    began = time.perf_counter()
    finding, _ = explain_recordings(recordings)
    seconds = time.perf_counter() - began
    assert finding.ranks == (culprit,), finding.summary
    targets.at_most(f"matching {MANY_RANKS:,} ranks' collectives", seconds, 2, " s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=1, help="0 only times the matching")
    options = parser.parse_args()
    if unknown := set(options.names) - SCENARIOS.keys():
        parser.error(f"no scenario is called {', '.join(sorted(unknown))}; --help lists them")
    seeds = range(options.seed, options.seed + options.rounds)
    with Targets() as targets:
        results = [try_one(name, seed) for seed in seeds for name in options.names or SCENARIOS]
        if trials := [trial for trial, _ in results]:
            judge_answers(targets, trials)
            judge_times(targets, trials)
            compare_analysers(targets, results)
        if not options.names:
            judge_matching(targets)


if __name__ == "__main__":
    main()
