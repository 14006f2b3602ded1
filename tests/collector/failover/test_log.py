import random

import pytest

from nvres.wire.session import JobRef
from nvres.wire.shared_stores import FolderStore
from nvres.wire.views import Event
from nvres_collector.control.changes import ChangeLog
from nvres_collector.control.state import JobState, SaveState
from nvres_collector.failover.log import DecisionLog


@pytest.fixture
def store():
    (store := FolderStore("key")).set_up()
    return store


class Writer:
    def __init__(self, store, claim, state=None):
        self.log, self._changes, self._saves = DecisionLog(store, claim), ChangeLog(), 0
        self.state = state or JobState("run", JobRef("key", "job"), 0)
        self.state.attach(self._changes)

    def decide(self, text):
        number = self.state.timeline.next_number()
        self.state.nodes.note_checkpoint(text)
        event = Event(number=number, kind="job", text=text[:20], time=0, generation=0)
        save = SaveState(self.state, self._changes.unsaved if self._saves else None, self._saves)
        self._changes.unsaved, self._saves = [], self._saves + 1
        return self.log.prepare(save, [event], self.state.serials.term)


def test_a_large_state_goes_in_parts_and_counts_only_when_all_are_there(store):
    writer, large = Writer(store, 1), random.Random(0).randbytes(1_500_000).hex()
    writer.log.write(writer.decide("small"))
    batch = writer.decide(large)
    assert max(map(len, batch.values.values())) <= 512 * 1024
    *first, last = batch.values.items()
    for name, value in first:
        store.put(name, value)
    state, events, _ = DecisionLog(store, 2).read()
    assert (state.nodes.checkpoint, len(events)) == ("small", 1)
    store.put(*last)
    assert DecisionLog(store, 2).read().state.nodes.checkpoint == large


def test_what_a_replaced_collector_writes_later_changes_nothing(store):
    old = Writer(store, 1)
    old.log.write(old.decide("first"))
    new = Writer(store, 2, DecisionLog(store, 2).read().state)
    new.log.write(batch := new.decide("the successor's"))
    new.log.compact(batch.replaces_before)
    for text in ("late", "later"):
        old.log.write(old.decide(text))
    state, events, _ = DecisionLog(store, 3).read()
    assert state.nodes.checkpoint == "the successor's"
    assert [event.text for event in events] == ["first", "the successor's"]


def test_a_long_run_leaves_few_entries_and_its_whole_timeline(store):
    writer = Writer(store, 1)
    for number in range(200):
        writer.log.write(batch := writer.decide(f"{number:<5000}"))
        if batch.replaces_before:
            writer.log.compact(batch.replaces_before)
    assert len(store.names("log")) < 60
    assert [int(event.text) for event in DecisionLog(store, 2).read().events] == list(range(200))
