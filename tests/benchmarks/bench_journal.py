"""What the journal costs the collector, and how quickly the commands start.

Commit: the wall time of `Archive.apply` for one state and one event, 2,000 times for a job of 4
ranks, and 200 times for one of 4,096. Load: for 20 s, each of 12,500 hosts hands in one step of 5
sections a second for each of its 8 GPU ranks, 500 hosts at a time, with one snapshot of all ranks
and a cap of 64 MB, so that thinning runs too. The figure is the CPU time of all threads, less that
of the same loop without a journal. Meanwhile a small job commits 25 times a second.
Start: the wall time of `nvres status --json` on an ended run, beside an empty interpreter.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import closing

from msgspec.structs import replace

from nvres.wire.packed_timings import pack
from nvres.wire.telemetry import Step, Timings
from nvres_collector.control.members import Member, Membership
from nvres_collector.control.state import SaveEvent, SaveSnapshot, SaveState
from nvres_collector.control.status import HostTimings
from nvres_collector.journal import Archive, Journal, layout
from tests.benchmarks.targets import Targets
from tests.support.journals import ADDRESS, event, record, snapshot, state

RANKS, SECONDS, BATCH, CAP_MB = 100_000, 20, 4000, 64
SECTIONS = tuple((name, "work") for name in ("data", "forward", "backward", "optimizer", "sync"))


def job_of(ranks):
    members = {
        n: Member(2**50 + n, n, f"node{n // 8:04}", f"node{n // 8:04}") for n in range(ranks)
    }
    return replace(state(f"job-{ranks}"), members=Membership(ranks, ranks, ranks, members))


def commit_ms(apply, job, number):
    began = time.perf_counter()
    apply([SaveState(job), SaveEvent(job.run, event(number))])
    return (time.perf_counter() - began) * 1000


def load(apply):
    """CPU seconds, and the milliseconds of each commit meanwhile."""
    noise, small, commits = random.Random(0).random, job_of(8), []
    picture = snapshot(0, "large", ranks=RANKS)
    apply([SaveState(state("large"))])

    def step():
        cpu, gpu = (tuple(noise() / 5 for _ in SECTIONS) for _ in range(2))
        return Step(7, cpu, noise(), 7, loss=noise(), gpu_seconds=gpu, gpu_wall=noise())

    reports = [
        HostTimings(
            "large",
            0,
            ranks,
            pack([Timings(SECTIONS, (step(),), None, noise(), age=noise()) for _ in ranks]),
            0,
        )
        for ranks in (tuple(range(first, first + 8)) for first in range(0, RANKS, 8))
    ]
    began, cpu = time.monotonic(), time.process_time()
    for turn, first in enumerate(range(0, RANKS * SECONDS, BATCH)):
        apply(reports[first % RANKS // 8 :][: BATCH // 8])
        if first == 0:
            apply([SaveSnapshot(picture, b"")])
        commits.append(commit_ms(apply, small, turn + 1))
        time.sleep(max(0, began + (first + BATCH) / RANKS - time.monotonic()))
    return time.process_time() - cpu, commits


def spread(values):
    tail = statistics.quantiles(values, n=100)[-1]
    return f"median {statistics.median(values):.2f}, 99% {tail:.2f}, worst {max(values):.2f} ms"


def start_ms(*arguments):
    times = []
    for _ in range(7):
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times)


def main(targets):
    os.environ["NVRES_JOURNAL_MB"] = str(CAP_MB)
    with closing(Archive(ADDRESS)) as archive:
        for ranks, count in ((4, 2000), (4096, 200)):
            job = job_of(ranks)
            times = [commit_ms(archive.apply, job, number + 1) for number in range(count)]
            targets.note(f"commit, {ranks} ranks", spread(times))
            if ranks == 4:
                targets.at_most("median commit, 4 ranks", statistics.median(times), 1, " ms")
        bare, _ = load(lambda actions: None)
        cpu, commits = load(archive.apply)
    targets.at_most(f"journal at {RANKS} ranks", (cpu - bare) / SECONDS * 100, 15, "% of a core")
    targets.note("commit of another job meanwhile", spread(commits))
    with Journal(path := layout.path_of("large")) as journal:
        assert journal.timings_are_thinned()
    targets.note(f"file under a cap of {CAP_MB} MB", f"{path.stat().st_size / 2**20:.1f} MB")

    record(state(ended=True), [snapshot(1)])
    status = start_ms("-m", "nvres_tui", "status", "llama", "--json")
    targets.note("nvres status --json", f"{status:.0f} ms (python: {start_ms('-c', ''):.0f} ms)")


if __name__ == "__main__":
    with Targets() as chosen:
        main(chosen)
