"""The journal and the backup store changes, and give the state back from them."""

import itertools
import os
import sqlite3
from contextlib import closing

import pytest

from nvres_collector.control.changes import ChangeLog
from nvres_collector.control.members import Member
from nvres_collector.control.state import SaveState, StateEncoder
from nvres_collector.journal import Archive, Journal, layout
from nvres_collector.server.backup import Backup
from tests.support.journals import ADDRESS, state


class Decider:
    def __init__(self, run="llama-1", ranks=4):
        self.state, self.log = state(run), ChangeLog()
        self.state.attach(self.log)
        self.numbers = itertools.count()
        for rank in range(ranks):
            self.state.members.add(Member(rank, rank, "host", "node"))

    def decide(self, padding=0):
        generation = self.state.lifecycle.generation + 1
        self.state.lifecycle.begin_generation(generation, 0)
        self.state.nodes.announce(str(generation) + "x" * padding)
        changes, self.log.unsaved = self.log.unsaved, []
        return SaveState(self.state, changes, next(self.numbers))


@pytest.fixture
def memory():
    descriptor = os.memfd_create("backup")
    yield descriptor
    os.close(descriptor)


def test_a_decision_costs_a_large_job_no_more_than_a_small_one():
    sizes = []
    for job in (Decider(ranks=4), Decider(ranks=4096)):
        encoder = StateEncoder()
        assert encoder.encode(job.decide())[1]
        sizes.append(len(encoder.encode(job.decide())[0]))
    assert sizes[0] == sizes[1] < 100


def test_the_journal_and_the_backup_stay_small_and_give_the_last_state(memory):
    jobs, backup = [Decider("a"), Decider("b")], Backup(memory)
    with closing(Archive(ADDRESS)) as archive:
        for turn in range(200):
            saves = [job.decide(padding=2000) for job in jobs[: 1 + turn % 2]]
            archive.apply(saves)
            backup.apply(saves)
            assert turn == 0 or Backup(memory).read() == [job.state for job in jobs]
        assert archive.look_up("a")[0] == jobs[0].state
    with closing(sqlite3.connect(layout.path_of("a"))) as connection:
        assert 1 < connection.execute("SELECT count(*) FROM decisions").fetchone()[0] < 20
    assert os.fstat(memory).st_size < 300_000


def test_a_save_that_was_dropped_leaves_no_gap(memory):
    job, backup = Decider(), Backup(memory)
    with closing(Archive(ADDRESS)) as archive:
        for rank in range(4, 7):
            job.state.members.add(Member(rank, rank, "host", "node"))
            save = job.decide()
            if rank != 5:
                archive.apply([save])
                backup.apply([save])
        assert [archive.look_up("llama-1")[0]] == Backup(memory).read() == [job.state]


def test_the_backup_keeps_a_run_that_its_reader_has_not_touched_and_drops_one_that_ended(memory):
    waiting, ending = Decider("waiting"), Decider("ending")
    Backup(memory).apply([waiting.decide(), ending.decide()])
    backup = Backup(memory)
    backup.read()
    ending.state.lifecycle.fire("all_gone", 0)
    backup.apply([ending.decide()])
    assert Backup(memory).read() == [waiting.state]


def test_what_a_collector_writes_after_its_successor_does_not_count():
    old, new = Decider(), Decider()
    new.state.serials.outrank(1)
    with closing(Archive(ADDRESS)) as first, closing(Archive(ADDRESS)) as second:
        first.apply([old.decide()])
        second.apply([new.decide()])
        first.apply([old.decide(), SaveState(old.state)])
    with Journal(layout.path_of("llama-1")) as journal:
        assert journal.state() == new.state
