"""A score for each rank, or the reason why it has none, and notes on what can't be judged."""

import numpy as np

from nvres.wire import limits
from nvres.wire.text import duration, name_ranks
from nvres_collector.analysis.arrays import Floats, median, unknown, usual, zeroed
from nvres_collector.analysis.comparison import HISTORY, INPUT, WORK
from nvres_collector.analysis.judge import Judge
from nvres_collector.analysis.outliers import FEWEST, WINDOW
from nvres_collector.analysis.phrases import listing, name
from nvres_collector.analysis.results import RankScore
from nvres_collector.analysis.roster import MOST_GROUPS, Roster, Seat
from nvres_collector.analysis.standing import Standing
from nvres_collector.analysis.window import OUTSIDE, RECENT

_FEWEST_TO_SCORE = 3
_NEGLIGIBLE = 0.02
_NO_SECTIONS = "no data: nothing is timed; call nvres.watch() or use nvres.section()"
_NOTHING_YET = "no data yet: timings come after a step with nvres.watch() or nvres.section()"
_ONLY_WAITS = "no data: all sections are waits, so no work is timed"
_NO_TIMINGS = "no data: no usable timings have come from it lately"
_TOO_EARLY = "no data: too few steps so far"
_HIDDEN = "can't tell: its sections fill the step, and may hold its waits"


def rate(judge: Judge) -> dict[int, RankScore]:
    standing = judge.standing
    seats, scores = standing.seats, _scores(judge)
    reasons: list[str | None] = [None] * len(seats)
    if _hides_waits(judge):
        reasons = [None if np.isnan(score) else _HIDDEN for score in scores]
        scores[:] = np.nan
    scores[judge.verdict.blame.unclear] = np.nan
    for column in judge.verdict.blame.unclear:
        reasons[column] = _HIDDEN
    for column in np.flatnonzero(np.isnan(scores)).tolist():
        reasons[column] = reasons[column] or _why_unscored(seats[column], standing)

    own = standing.own
    places = standing.places("work", "input")
    least = _NEGLIGIBLE * zeroed(standing.working)
    losses = np.vstack([least, zeroed(own - standing.theirs)[places]])
    slowest = np.array([None, *(standing.names[place] for place in places)])[losses.argmax(0)]
    has_timings = ~np.isnan(own[: len(standing.names)]).all(0)
    waiting = standing.total("wait", own) / usual(standing.window.step)
    waiting[~has_timings | (not standing.has_waits)] = np.nan
    clocks = np.where([seat.on_gpu for seat in seats], "gpu", "cpu").astype(object)
    ratings = map(
        RankScore,
        _listed(scores),
        reasons,
        np.where(has_timings & judge.knows_clock, clocks, np.array(None)).tolist(),
        [seat.group for seat in seats],
        slowest.tolist(),
        _listed(waiting),
    )
    return dict(zip((seat.rank for seat in seats), ratings, strict=True))


def notes(judge: Judge, roster: Roster, ratings: dict[int, RankScore]) -> list[str]:
    standing = judge.standing
    unscored: dict[str, list[int]] = {}
    for rank, rating in ratings.items():
        if rating.why_unscored and rating.why_unscored != _HIDDEN:
            unscored.setdefault(rating.why_unscored, []).append(rank)
    lines = [f"{name_ranks(ranks)}: {why}" for why, ranks in unscored.items()]

    has_peers = standing.peers.sizes > 1
    alone = np.isfinite(standing.own) & np.isnan(standing.theirs) & has_peers
    places = standing.places("work", "input")
    if lonely := [name(standing.names[place]) for place in places if alone[place].any()]:
        seconds = np.where(alone, standing.own, 0)[places].sum(0)
        most = int(seconds.argmax())
        lines.append(
            f"no peers for {listing(lonely)}: only one rank of a group runs it, so it is in no "
            f"score; it takes rank {standing.seats[most].rank} {duration(seconds[most])} a step"
        )
    if unclear := [standing.seats[column].rank for column in judge.verdict.blame.unclear]:
        lines.append(
            f"can't tell who is slow: {name_ranks(unclear)} are longer in some sections and "
            "shorter in others, so some of them wait; nvres.watch() tells waiting from work"
        )
    elif len(places) and not standing.has_waits and has_peers.any():
        lines.append(
            "can't tell waiting from work, as no section is a wait: a delay inside a section with "
            "a collective, or outside all sections, goes unseen; nvres.watch() times waits apart"
        )
    if 0 < len(judge.window.step) < FEWEST:
        lines.append(f"too few steps to judge: a finding needs {FEWEST} samples")
    if roster.too_many_sections:
        lines.append(
            f"only the first {limits.SECTIONS} section names are scored; "
            "keep step numbers and the like out of names"
        )
    return lines


def _scores(judge: Judge) -> Floats:
    standing = judge.standing
    ratios = {}
    for aspect in (WORK, INPUT):
        gaps = judge.suspects[aspect].gaps if aspect in judge.suspects else unknown(0, 1)
        lately = np.isfinite(gaps[-RECENT:]).sum(0) >= _FEWEST_TO_SCORE
        ratio = np.where(lately, np.expm1(usual(gaps[-WINDOW // 2 :])), np.nan)
        ratios[aspect] = np.broadcast_to(ratio, len(standing.seats)).copy()
    for culprit in judge.verdict.blame.culprits:
        if culprit.aspect != HISTORY:
            ratios[INPUT if culprit.aspect == INPUT else WORK][culprit.column] = culprit.slower
    work, data = np.maximum(ratios[WORK], 0), np.maximum(ratios[INPUT], 0)
    scores: Floats = 1 / (1 + np.where(np.isnan(work), data, work + zeroed(data)))
    return scores


def _hides_waits(judge: Judge) -> bool:
    """Ranks that wait for each other inside their sections all take as long as the slowest."""
    standing = judge.standing
    if standing.has_waits or judge.verdict.blame.culprits:
        return False
    return bool(median(standing.own[OUTSIDE]) < 0.01 * usual(judge.window.step))


def _why_unscored(seat: Seat, standing: Standing) -> str:
    if not standing.names:
        if standing.window.samples:
            return _NO_SECTIONS
        return _TOO_EARLY if seat.batches else _NOTHING_YET
    if "work" not in standing.kinds and "input" not in standing.kinds:
        return _ONLY_WAITS
    if np.isnan(standing.own[: len(standing.names), seat.column]).all():
        return _NO_TIMINGS
    if seat.group_refused:
        return f"no peers: only {MOST_GROUPS} groups are told apart"
    if standing.peers.sizes[seat.column] == 1:
        return "no peers: no other rank is in its group and timed on the same clock"
    if len(standing.window.step) < FEWEST:
        return _TOO_EARLY
    return "no peers: none has timed the same work lately"


def _listed(shares: Floats) -> list[float | None]:
    rounded = np.minimum(shares, 1).astype(float).round(3).astype(object)
    rounded[~np.isfinite(shares)] = None
    listed: list[float | None] = rounded.tolist()
    return listed
