"""Takes one profile from start to end: asks for it, follows it, fetches it and writes it."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nvres.wire import profiles
from nvres.wire.errors import NvresError
from nvres.wire.operator import GetSnapshot, SnapshotAnswer
from nvres.wire.profiles import (
    EndProfile,
    GetProfile,
    GetTrace,
    ProfileStatus,
    RankProfile,
    StartProfile,
    TracePart,
)
from nvres.wire.text import duration, name_ranks, size
from nvres.wire.views import ENDED_STATES, RankView
from nvres_collector.journal import layout
from nvres_tui.client import Client, Refusal, Unreachable
from nvres_tui.live_jobs import LiveJob, has_ended
from nvres_tui.profiling import traces
from nvres_tui.profiling.losses import Breakdown, break_down, losses
from nvres_tui.profiling.summary import MOST_LOSSES, ProfiledRank, Summary, choose
from nvres_tui.sources.live import operator_name

DEFAULT_STEPS = 3
_POLL_SECONDS = 0.1
_PART_TIMEOUT = 3.0
_FETCH_PATIENCE = 60.0
_END_SECONDS = 1.0
_AS_GOOD_AS_PEERS = 0.9
Tell = Callable[[str], None]


def take_profile(
    live: LiveJob, ranks: Sequence[int], steps: int, output: Path, tell: Tell
) -> Summary:
    """No `ranks` means the worst and a typical peer.

    `tell` hears several times a second what is going on, and may raise to stop it.
    """
    traces.writable(output)
    run = live.summary.run
    with live.client() as client:
        try:
            snapshot = client.ask(GetSnapshot(run), SnapshotAnswer).snapshot
            if snapshot.state in ENDED_STATES:
                raise Refusal("the job has ended")
            if snapshot.simulated:
                raise Refusal("its ranks are simulated")
            views = choose(snapshot.ranks, ranks)
            numbers = tuple(view.rank or 0 for view in views)
            request = StartProfile(
                run, uuid.uuid4().hex, operator_name(), snapshot.generation, numbers, steps
            )
            try:
                recorded = _record(client, request, tell)
                packed = _fetch(client, request, recorded, tell)
            finally:
                with suppress(NvresError):  # Silence ends it too.
                    client.ask(EndProfile(run, request.id), ProfileStatus, _END_SECONDS)
        except (Refusal, Unreachable) as error:
            is_over = isinstance(error, Unreachable) and has_ended(layout.path_of(run))
            why = "the job has ended" if is_over else error
            raise NvresError(f"{live.summary.job} was not profiled: {why}") from None
    tell(f"writing {output}")
    target = traces.writable(output)  # Again, since a file may have appeared meanwhile.
    profiled, breakdowns, notes = _write(target, views, recorded, packed)
    own, peer = breakdowns[0], breakdowns[1] if len(views) > 1 else None
    return Summary(
        job=snapshot.job,
        run=run,
        output=str(output.absolute()),
        steps=steps,
        slow_rank=numbers[0],
        peer_rank=numbers[1] if peer else None,
        ranks=tuple(profiled),
        operators=tuple(losses(own.operators, peer.operators if peer else None)[:MOST_LOSSES]),
        kernels=tuple(losses(own.kernels, peer.kernels if peer else None)[:MOST_LOSSES]),
        notes=tuple(_notes(views, profiled, breakdowns, notes)),
    )


def _record(client: Client, request: StartProfile, tell: Tell) -> Sequence[RankProfile]:
    ranks = client.ask(request, ProfileStatus).ranks
    while unfinished := [each for each in ranks if each.stage != "done"]:
        stages = {each.stage for each in unfinished}
        if "waiting" in stages:
            tell(f"waiting for {name_ranks(request.ranks)} to start the profiler")
        elif "recording" in stages:
            step = min(min(each.recorded for each in unfinished) + 1, request.steps)
            tell(f"recording step {step} of {request.steps}")
        else:
            tell("waiting for the traces to be saved")
        time.sleep(_POLL_SECONDS)
        ranks = client.ask(GetProfile(request.run, request.id), ProfileStatus).ranks
    return ranks


def _fetch(
    client: Client, request: StartProfile, ranks: Sequence[RankProfile], tell: Tell
) -> list[bytes]:
    """One part is on its way at a time, so nothing that the job has to say waits behind many."""
    got = {each.rank: bytearray() for each in ranks}
    total, moved_at = sum(each.size for each in ranks), time.monotonic()
    while True:
        tell(f"fetching {size(total)}: {10 * sum(map(len, got.values())) // total * 10}%")
        for each in (each for each in ranks if len(got[each.rank]) < each.size):
            wanted = GetTrace(request.run, request.id, each.rank, len(got[each.rank]))
            with suppress(Unreachable):  # A part may be lost. The next request shows if all is.
                if not (data := client.ask(wanted, TracePart, _PART_TIMEOUT).data):
                    raise Refusal(f"rank {each.rank} no longer has its trace; try again")
                got[each.rank] += data
                moved_at = time.monotonic()
        if not (missing := [each.rank for each in ranks if len(got[each.rank]) < each.size]):
            return [bytes(data) for data in got.values()]
        if time.monotonic() - moved_at >= _FETCH_PATIENCE:
            raise Refusal(f"{name_ranks(missing)} stopped answering; see `nvres status`")
        client.ask(GetProfile(request.run, request.id), ProfileStatus)
        time.sleep(profiles.PART_SECONDS * (1.25 + len(missing) / 8))


def _write(
    path: Path, views: Sequence[RankView], ranks: Sequence[RankProfile], packed: Sequence[bytes]
) -> tuple[list[ProfiledRank], list[Breakdown], list[profiles.TraceNotes]]:
    """Only one rank's events are in memory at a time."""
    notes = [traces.read_notes(each.rank, data) for each, data in zip(ranks, packed, strict=True)]
    shifts = traces.clock_shifts([each.clock_ahead or (0, 0) for each in ranks])
    ahead = [round(shift * 1e9) for shift, _ in shifts]
    start = min(each.boundaries[0] - shift for each, shift in zip(notes, ahead, strict=True))
    profiled, breakdowns = [], []
    with traces.merging(path, start) as merger:
        for place, (view, each) in enumerate(zip(views, ranks, strict=True)):
            trace = traces.read_trace(each.rank, packed[place])
            breakdowns.append(found := break_down(trace))
            merger.add(trace, f"rank {each.rank} on {view.host}", ahead[place])
            times = found.step_seconds, found.waiting_seconds, *shifts[place]
            first_step = trace.notes.after_step + 1
            profiled.append(ProfiledRank(each.rank, view.host, view.score, first_step, *times))
    return profiled, breakdowns, notes


def _notes(
    views: Sequence[RankView],
    ranks: Sequence[ProfiledRank],
    breakdowns: Sequence[Breakdown],
    notes: Sequence[profiles.TraceNotes],
) -> Iterator[str]:
    worst = views[0]
    if len(views) > 1:
        if worst.finding is None and (worst.score is None or worst.score >= _AS_GOOD_AS_PEERS):
            yield "none of these ranks is known to be slow, so the differences may be noise"
        if worst.group != views[1].group:
            yield f"ranks {worst.rank} and {views[1].rank} are in different groups"
    if len({each.first for each in notes}) > 1:
        yield "the ranks were at different steps, so each recorded its own"
    if not all(each.knows_waits for each in breakdowns):
        yield (
            "the time from a collective to the next operator counts as waiting; "
            "nvres.watch() tells waiting from work"
        )
    if on_gpu := [rank.rank for rank, each in zip(ranks, notes, strict=True) if each.on_gpu]:
        yield (
            f"{name_ranks(on_gpu)} may launch kernels more slowly until the next restart of "
            "processes, since torch has no safe way to unload CUPTI"
        )
    for rank, breakdown, its_notes in zip(ranks, breakdowns, notes, strict=True):
        if its_notes.on_gpu and not breakdown.kernels.seconds:
            yield f"rank {rank.rank} recorded no kernels; another tool may be using CUPTI"
        if not its_notes.is_whole:
            yield (
                f"the GPU of rank {rank.rank} was far behind its CPU, or waited for a peer, so "
                "its kernels may be those of other steps"
            )
        if ahead := rank.clock_ahead_seconds:
            yield (
                f"the clock of rank {rank.rank} is {duration(abs(ahead))} "
                f"{'ahead' if ahead > 0 else 'behind'}, which the trace corrects to within "
                f"{duration(rank.clock_error_seconds)}"
            )
