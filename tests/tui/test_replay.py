from contextlib import closing

import pytest

from nvres.wire.errors import NvresError
from nvres.wire.operator import Selection, Wanted
from nvres_collector.journal import Journal, JournalError
from nvres_tui.sources.replay import Replay
from tests.support.journals import START, event, record, snapshot, state

WANTED = Wanted(table=Selection(), events=True)


@pytest.fixture
def now():
    return [0.0]


@pytest.fixture
def path():
    snapshots = [snapshot(second, step=second, loss=float(second)) for second in range(200)]
    return record(state(ended=True), snapshots, [event(1, at=0), event(2, at=50.5)])


@pytest.fixture
def replay(path, now):
    with closing(Replay(Journal(path), clock=lambda: now[0])) as source:
        yield source


def test_it_plays_pauses_and_stops_at_the_end(replay, now):
    def after(seconds):
        now[0] += seconds
        return replay.frame(WANTED).job

    assert after(30).step == 0
    assert after(3).step == 3
    replay.set_speed(8)
    assert after(2).step == 19
    replay.set_speed(0)
    assert after(60).step == 19
    replay.set_speed(64)
    assert (after(60).step, after(0).state) == (199, "finished")
    assert replay.playback().position == replay.playback().end == START + 199


def test_a_seek_shows_only_what_had_happened_by_then(replay):
    for second, events in [(150, 2), (50, 1), (51, 2), (199, 2), (-5, 1)]:
        replay.seek(START + second)
        frame, second = replay.frame(WANTED), max(second, 0)
        assert (frame.job.step, len(frame.events), len(frame.table.rows)) == (second, events, 4)
        assert frame.loss == tuple(range(second + 1))[-120:]


def test_it_gives_no_orders(replay):
    assert replay.read_only
    with pytest.raises(NvresError, match="only a live job"):
        replay.restart(None)


def test_a_run_that_died_before_its_first_snapshot_still_shows_its_events():
    with closing(Replay(Journal(record(state(), events=[event(1, at=2)])))) as replay:
        replay.seek(START + 99)
        frame = replay.frame(WANTED)
    assert (frame.job.state, len(frame.events)) == ("starting", 1)


def test_damage_in_the_middle_is_found_before_the_screen_opens(path):
    damaged = bytearray(path.read_bytes())
    damaged[10 * 4096 : 11 * 4096] = b"\xff" * 4096
    path.write_bytes(damaged)
    with pytest.raises(JournalError, match="damaged"):
        Replay(Journal(path))
    assert path.read_bytes() == damaged
