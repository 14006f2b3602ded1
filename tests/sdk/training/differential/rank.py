"""One rank's process: `rank.py plain|nvres SEED...` runs those loops in turn.

It writes what it sees to files in the current folder, from which a process that replaces a killed
one also learns which loop the job is in.
"""

import json
import os
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from tests.sdk.training.differential import data, loop
from tests.sdk.training.differential.plans import plan

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def record(seed, mode, **facts):
    with Path(f"{seed}.{mode}").open("a") as file:
        print(json.dumps({"rank": RANK, **facts}), file=file)


def records(folder, seed, mode):
    path = Path(folder, f"{seed}.{mode}")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@contextmanager
def at_each_line(callback):
    """Of the script, in this process."""
    pid = os.getpid()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (loop.__file__, data.__file__) or os.getpid() != pid:
            return None
        if event == "line" and not frame.f_code.co_qualname.startswith("Plain"):
            callback(f"{frame.f_code.co_name}:{frame.f_lineno}")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def run_plain(it):
    lines = []
    sets_epoch = it.data == "distributed" or (
        it.data == "script_sets_epoch" and it.loop != "epochs"
    )
    if not dist.is_initialized():
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), None, SIZE, RANK)
    loop.seed(it.seed)
    script = loop.Script(it, RANK, SIZE)
    with at_each_line(lines.append):
        result = script.train(
            lambda **_: loop.Plain(sets_epoch),
            lambda step, batch: record(it.seed, "plain", step=step, batch=batch),
        )
    record(it.seed, "plain", result=result, lines=len(lines))
    dist.barrier()
    assert "nvres" not in sys.modules


class Faults:
    """The first strikes at any line of the loop, and the second within 300 lines of the restart."""

    def __init__(self, it):
        self.it, self.left = it, None
        # Until a process has met its `Resume`, a rerun begins with the random state that it finds.
        self.may_strike = it.seeds_inside or it.is_made_outside
        self.number = sum("fault" in each for each in records(".", it.seed, "nvres"))
        if self.number < len(it.faults):
            self.kind, who, when = it.faults[self.number]
            plain = [each for each in records(".", it.seed, "plain") if each["rank"] == RANK]
            if int(who * SIZE) == RANK:
                self.left = int(when * (300 if self.number else plain[-1]["lines"]))

    def __call__(self, line):
        if self.left is not None:
            self.left -= 1
            if self.left < 0 and self.may_strike:
                self.left = None
                record(self.it.seed, "nvres", fault=self.kind, line=line)
                self.strike()

    def strike(self):
        from tests.sdk.training.helpers import ask_for_restart
        from tests.support.jobs import idle

        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "raise":
            raise RuntimeError("an injected fault")
        ask_for_restart()
        idle()


def run_with_nvres(it):
    import nvres
    from nvres.rank.runtime import get_runtime
    from nvres.training.memory import rollback

    def make_resume(**objects):
        resume = nvres.Resume(f"saved{it.seed}", it.every, undo=it.undo, **objects)
        source = resume.restore()
        now["faults"].may_strike = True
        record(it.seed, "nvres", source=source, start=resume.step, run=get_runtime().generation)
        return resume

    def note(step, batch):
        record(it.seed, "nvres", step=step, batch=batch, run=get_runtime().generation)

    @nvres.inprocess.Wrapper(soft_timeout=100, hard_timeout=200)
    def train():
        faults = now["faults"] = Faults(
            it
        )  # Before the group exists, so no rank has struck again yet.
        dist.init_process_group("gloo")
        if it.seeds_inside and not outside:
            loop.seed(it.seed)
        script = outside or loop.Script(it, RANK, SIZE)
        with at_each_line(faults):
            result = script.train(make_resume, note)
        dist.barrier()
        dist.destroy_process_group()
        return result

    now = {}
    rollback._SMALL_MODEL_BYTES = 0
    print(f"\nLOOP {it.seed}", flush=True)
    loop.seed(it.seed)
    outside = loop.Script(it, RANK, SIZE) if it.is_made_outside else None
    record(it.seed, "nvres", result=train())


def await_other_threads():
    """CPython deadlocks in a child that is forked just as a gloo thread asks for the GIL."""
    own = threading.get_native_id()
    while True:
        with suppress(OSError):  # One has just ended.
            others = [path for path in Path("/proc/self/task").iterdir() if int(path.name) != own]
            if not any(") R " in (path / "stat").read_text() for path in others):
                return
        os.sched_yield()


def main(mode, *seeds):
    os.register_at_fork(before=await_other_threads)
    for seed in map(int, seeds):
        if not any("result" in each and each["rank"] == RANK for each in records(".", seed, mode)):
            (run_plain if mode == "plain" else run_with_nvres)(plan(seed))
    if mode == "plain":
        os._exit(0)  # Torch may deadlock as it frees a group.


if __name__ == "__main__":
    main(*sys.argv[1:])
