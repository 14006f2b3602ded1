"""How `straggler.Detector` gathers its reports without a collective."""

from typing import Annotated

from msgspec import Meta

from nvres.wire import limits
from nvres.wire.base import Amount, Count, Message, Name, Rank, Record, Seconds
from nvres.wire.views import Finding

GATHER_SECONDS = 2.0
"""How long a report waits for late ranks."""
FINDINGS = 32
Amounts = Annotated[dict[Name, Amount], Meta(max_length=limits.SECTIONS)]


class RankSummary(Record, frozen=True, array_like=True):
    """One rank's sections since its last report, in milliseconds."""

    node: Name
    medians: Amounts = {}  # noqa: RUF012
    individual: Amounts = {}  # noqa: RUF012
    """Scores against the rank's own best medians."""
    gpu_medians: Amounts = {}  # noqa: RUF012
    gpu_totals: Amounts = {}  # noqa: RUF012
    gpu_individual: Amount | None = None


class Meeting(Record, frozen=True, array_like=True):
    """The call of `generate_report_if_interval_elapsed` at which the ranks next compare clocks."""

    call: Count
    reports: bool
    """A report is due at that call."""
    interval: Seconds


class DetectorSummary(Message, frozen=True):
    """A rank's part of a report, or its proposal for the next meeting."""

    report: Count
    """The report's number, or with a proposal the current call's. The answer repeats it."""
    generation: Count
    summary: RankSummary | None = None
    proposal: Meeting | None = None
    gather: bool = True
    """If True, rank 0 alone is answered, with all summaries. Else each gets the best medians."""


class DetectorScores(Message, frozen=True):
    """What a rank needs for its report, or the meeting that was agreed."""

    report: Count
    generation: Count
    best: Amounts = {}  # noqa: RUF012
    """Each section's lowest median on any rank."""
    gpu_best: Amounts = {}  # noqa: RUF012
    ranks: Annotated[dict[Rank, RankSummary], Meta(max_length=limits.RANKS)] = {}  # noqa: RUF012
    findings: Annotated[tuple[Finding, ...], Meta(max_length=FINDINGS)] = ()
    meeting: Meeting | None = None
