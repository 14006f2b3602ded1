"""python -m tests.sdk.training.differential FIRST COUNT [RANKS]"""

import re
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.sdk.training.differential.compare import compare
from tests.sdk.training.differential.plans import plan

IN_ONE_JOB = 40


def run_job(seeds, ranks):
    """The folder of one that went wrong is left for a look."""
    size = ranks or (4 if seeds[0] // IN_ONE_JOB % 10 == 9 else 2)
    folder = Path(tempfile.mkdtemp(prefix="differential-"))
    try:
        outcomes = compare(folder, seeds, size)
    except Exception as error:
        print(f"{seeds}, {size} ranks, {folder}: {error}", flush=True)
        return Counter(wrong=len(seeds))
    tally = Counter()
    for each in outcomes:
        undo = plan(each.seed).undo
        tally.update(loops=1, faults=len(each.faults))
        # The manual's one limit that a fault can reach here. It counts only if nvres has warned.
        is_told = each.is_guessed and "samples_on_rank_0" in plan(each.seed).idioms
        tally["differ, after a warning" if is_told else "wrong"] += bool(each.wrong)
        tally.update(f"restarts from {source}, undo={undo}" for source in each.sources)
        tally.update("went back: " + re.sub(r"\d+", "N", reason) for reason in each.reasons)
        tally["loops in which a rank did not run the end of a step"] += each.is_guessed
        if each.wrong:
            print(f"{folder}, {size} ranks: {each}\n  {plan(each.seed)}", flush=True)
    if not tally["wrong"]:
        shutil.rmtree(folder)
    print(f"{seeds}: {tally['wrong']} wrong", flush=True)
    return tally


def main(first, count, ranks=None):
    seeds, total = range(first, first + count), Counter(wrong=0)
    jobs = [seeds[start : start + IN_ONE_JOB] for start in range(0, count, IN_ONE_JOB)]
    with ThreadPoolExecutor(3) as pool:
        for tally in pool.map(lambda job: run_job(job, ranks), jobs):
            total.update(tally)
    print(*(f"{count:6} {what}" for what, count in sorted(total.items())), sep="\n")
    sys.exit(bool(total["wrong"]))


main(*map(int, sys.argv[1:]))
