"""Which ranks to profile and to compare, and what a profile found, as data and in words."""

from collections.abc import Sequence

from msgspec import Struct

from nvres.wire.errors import NvresError
from nvres.wire.text import clip, counted, duration, name_ranks
from nvres.wire.views import RankView
from nvres_tui.output import table
from nvres_tui.profiling.losses import Loss

MOST_LOSSES = 100
_ROWS = 8
_LEAST_SHARE = 0.002
"""Of a step. A smaller loss gets no row."""
_NAME_CHARS = 64


class ProfiledRank(Struct, frozen=True):
    rank: int
    host: str
    score: float | None
    first_step: int
    step_seconds: float
    waiting_seconds: float
    clock_ahead_seconds: float
    """Of the slow rank's. It has been taken off in the trace."""
    clock_error_seconds: float


class Summary(Struct, frozen=True, kw_only=True):
    """As JSON this is a public format: add fields, never change them."""

    schema: int = 1
    job: str
    run: str
    output: str
    steps: int
    slow_rank: int
    peer_rank: int | None
    ranks: tuple[ProfiledRank, ...]
    operators: tuple[Loss, ...]
    kernels: tuple[Loss, ...]
    notes: tuple[str, ...]


def choose(views: Sequence[RankView], wanted: Sequence[int]) -> list[RankView]:
    """The worst rank, then its most typical peer, then the rest of those `wanted`."""
    active = {view.rank: view for view in views if view.rank is not None}
    if unknown := set(wanted) - active.keys():
        raise NvresError(f"the job has no active {name_ranks(unknown)}; see `nvres status`")
    working = [view for view in active.values() if view.state in ("active", "waiting")]
    chosen = [active[rank] for rank in dict.fromkeys(wanted)] or working or list(active.values())
    if not chosen:
        raise NvresError("the job has no rank yet; try again when it runs")
    worst = min(chosen, key=lambda view: (view.finding is None, _score(view), view.rank))
    others = [view for view in chosen if view is not worst]
    peers = [view for view in others if view.group == worst.group] or others
    if not peers:
        return [worst]
    # What slows the worst rank may slow its whole host.
    peers = [view for view in peers if view.finding is None] or peers
    peers = [view for view in peers if view.host != worst.host] or peers
    peers = [view for view in peers if view.score is not None] or peers
    peer = sorted(peers, key=_score)[len(peers) // 2]
    return [worst, peer, *(view for view in others if wanted and view is not peer)]


def _score(view: RankView) -> float:
    return 2.0 if view.score is None else view.score


def summary_lines(summary: Summary, name_chars: int = _NAME_CHARS) -> list[str]:
    rows = [
        (
            each.rank,
            each.host,
            None if each.score is None else f"{each.score:.2f}",
            duration(each.step_seconds),
            duration(each.waiting_seconds),
        )
        for each in summary.ranks
    ]
    first = summary.ranks[0].first_step
    lines = [
        f"Profiled {counted(summary.steps, 'step')} of {summary.job}, from step {first}.",
        "",
        *table(("RANK", "HOST", "SCORE", "STEP", "WAITING"), rows),
    ]
    if summary.peer_rank is None:
        heading = f"Where rank {summary.slow_rank} spends a step"
    else:
        heading = f"Where rank {summary.slow_rank} loses time to rank {summary.peer_rank} in a step"
    kinds = (("KERNEL", summary.kernels), ("OPERATOR", summary.operators))
    tables = [_loss_table(summary, kind, found, name_chars) for kind, found in kinds]
    lines += ["", f"{heading}:" if any(tables) else f"{heading}: nowhere."]
    lines += [line for each in tables if each for line in (*each, "")] or [""]
    lines += [f"Note: {note}" for note in summary.notes]
    return [*lines, f"Wrote {summary.output}; open it at ui.perfetto.dev."]


def _loss_table(summary: Summary, kind: str, found: Sequence[Loss], name_chars: int) -> list[str]:
    least = _LEAST_SHARE * summary.ranks[0].step_seconds
    rows = [
        (
            None if loss.lost_seconds is None else duration(loss.lost_seconds),
            duration(loss.seconds),
            None if loss.peer_seconds is None else duration(loss.peer_seconds),
            _calls(loss),
            clip(loss.name, name_chars),
        )
        for loss in found[:_ROWS]
        if loss.seconds - (loss.peer_seconds or 0) >= least
    ]
    header = ("LOST", f"RANK {summary.slow_rank}", f"RANK {summary.peer_rank}", "CALLS", kind)
    return table(header, rows) if rows else []


def _calls(loss: Loss) -> str | None:
    counts = (f"{round(n, 1):g}" for n in (loss.calls, loss.peer_calls) if n is not None)
    return " vs ".join(dict.fromkeys(counts)) or None
