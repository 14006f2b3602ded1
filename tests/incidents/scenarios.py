"""The faults of faulty_job.py, each with the finding that is right for it."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path

JOB = Path(__file__).with_name("faulty_job.py")
RANKS = 4


@dataclass(frozen=True)
class Scenario:
    fault: str
    kind: str | None
    """None for a healthy job, which must get no finding."""
    reason: str | None = None
    """Only hangs and deaths have fixed reasons."""
    _: KW_ONLY
    layout: str = "ddp=4"
    has_culprit: bool = True
    mark: str | None = None
    """The mark on the line to name, if it is not the fault's name."""
    ends: bool = False
    """Whether the job ends by itself."""
    has_dumps: bool = False
    """Whether all ranks can write their flight recorders. Gloo's leave out sends and receives."""

    @property
    def line(self):
        """None if the fault has no line that must be named."""
        lines = enumerate(JOB.read_text().split("\n"), 1)
        return next(
            (n for n, text in lines if text.endswith(f"<- {self.mark or self.fault}")), None
        )


_LAYOUTS = {
    "tensor": "tensor=4",
    "pipeline": "1f1b=4",
    "fsdp": "shard=4",
    "fsdp_tensor": "shard=2,tensor=2",
}

SCENARIOS = {
    "blocked": Scenario("blocked", "hang", "absent", has_dumps=True),
    "spinning": Scenario("spinning", "hang", "absent", has_dumps=True),
    "holds_gil": Scenario("holds_gil", "hang", "absent"),
    "peers_time_out": Scenario("too_late", "hang", "absent", ends=True),
    "lone_barrier": Scenario("lone_barrier", "hang", "mismatch", has_dumps=True),
    "short_shard": Scenario("short_shard", "hang", "mismatch", has_dumps=True),
    "other_size": Scenario("other_size", "hang", "mismatch", ends=True),
    "leaves": Scenario("leaves", "hang", "left", ends=True),
    "hidden_error": Scenario("hidden_error", "hang", "raised", has_dumps=True),
    "stuck_worker": Scenario("stuck_worker", "hang", "loader", has_dumps=True),
    "wrong_world": Scenario("wrong_world", "hang", "never_joined", has_culprit=False),
    "skips_group": Scenario("skips_group", "hang", "never_joined"),
    "polling": Scenario("polling", "hang", "all_stuck", has_culprit=False),
    "dead_link": Scenario("dead_link", "hang", "in_flight", has_culprit=False, has_dumps=True),
    "prompt": Scenario("prompt", "hang", "debugger", has_dumps=True),
    **{
        f"hung_{name}": Scenario(
            "blocked_layer",
            "hang",
            "absent",
            layout=layout,
            mark="blocked",
            has_dumps=name != "pipeline",
        )
        for name, layout in _LAYOUTS.items()
    },
    "raises": Scenario("raises", "death", "exception", ends=True),
    "killed": Scenario("killed", "death", "killed", ends=True),
    "fatal_leak": Scenario("fatal_leak", "death", "out_of_memory", mark="leak", ends=True),
    "segfault": Scenario("segfault", "death", "crashed", ends=True),
    "exits": Scenario("exits", "death", "exit", ends=True),
    "slow_logger": Scenario("slow_logger", "stall"),
    "collections": Scenario("collections", "stall"),
    "slow_input": Scenario("slow_input", "input_bound", has_culprit=False),
    "slow_link": Scenario("slow_link", "communication_bound", has_culprit=False),
    "no_averaging": Scenario("no_averaging", "diverged", has_culprit=False),
    "bad_sample": Scenario("bad_sample", "bad_numbers"),
    "leak": Scenario("leak", "memory_growth"),
    "slow_ddp": Scenario("slow", "slow_rank"),
    **{
        f"slow_{name}": Scenario("slow", "slow_rank", layout=layout)
        for name, layout in _LAYOUTS.items()
    },
    "healthy_ddp": Scenario("evaluation", None, has_culprit=False, ends=True),
    **{
        f"healthy_{name}": Scenario("none", None, layout=layout, has_culprit=False, ends=True)
        for name, layout in _LAYOUTS.items()
    },
}
