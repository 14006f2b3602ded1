"""Finds the timings of a rank's last pulse, which its agent has taken out and merged."""

from nvres.wire.packed_timings import by_rank
from nvres.wire.telemetry import Timings
from nvres_collector.control.status import HostTimings, ProcessStatus


class LastTimings:
    """Holds each host's last report. It unpacks only those that are asked for."""

    def __init__(self) -> None:
        self._reports: dict[int, HostTimings] = {}
        """By the highest rank in them."""
        self._newest: HostTimings | None = None

    def add(self, report: HostTimings) -> None:
        self._newest = self._reports[max(report.ranks, default=-1)] = report

    def newest(self) -> list[Timings]:
        report = self._newest
        return [timings for _, timings in by_rank(report.ranks, report.timings)] if report else []

    def of(self, process: ProcessStatus) -> Timings | None:
        for report in self._reports.values():
            if report.heard_at == process.pulse_at and process.rank in report.ranks:
                return dict(by_rank(report.ranks, report.timings)).get(process.label)
        return None
