"""One SQLite file for each run: what a new collector recovers from, and what is read afterwards."""

from nvres_collector.journal.archive import Archive
from nvres_collector.journal.layout import JournalError, RunRecord
from nvres_collector.journal.reader import Journal, recorded_runs

__all__ = ["Archive", "Journal", "JournalError", "RunRecord", "recorded_runs"]
