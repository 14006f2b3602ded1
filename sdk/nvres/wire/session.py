"""Opening and keeping a connection. A hello binds it to one process of one job."""

from typing import Annotated

from msgspec import Meta

from nvres.wire import limits
from nvres.wire.base import Count, Message, Name, Record, Seconds
from nvres.wire.views import Finding

_Url = Annotated[str, Meta(max_length=limits.URL_CHARS)]
AlertUrls = Annotated[tuple[_Url, ...], Meta(max_length=limits.ALERT_URLS)]
"""Where a job's alerts go. They are secrets: the link adds them to a hello, and none is stored."""


class JobRef(Record, frozen=True):
    key: Name
    """This is the same in all ranks of a launch, and differs from that of any other job."""
    name: Name
    simulated: bool = False
    shares_logs: bool = False
    """A view-only key may read its ranks' output."""


class Greeting(Message, frozen=True, kw_only=True):
    """What the hellos of ranks and of nodes have in common."""

    job: JobRef
    host: Name
    node: Name
    """Names the agent that can see and signal the process."""
    run: Name = ""
    """The run that an earlier welcome named, so that reconnecting never joins another one."""


class Welcome(Message, frozen=True):
    run: Name
    generation: Count
    standalone: bool
    """An operator started this collector, so ranks do not start it again."""
    checkpoint: str = ""
    """The path in the job's last `LastCheckpoint`."""


class Ack(Message, frozen=True):
    """Events up to `seen` are in the journal."""

    seen: Count
    pace: Seconds = 0
    """The least time between pulses that the collector can keep up with."""


class HelloWanted(Message, frozen=True):
    """The collector does not know the sender, which has to say hello again."""


class Refused(Message, frozen=True):
    reason: str
    retry: bool = False
    """The sender should look for its collector again, and say nothing to the user yet."""


class Notice(Message, frozen=True):
    """A line for the job's output. One launcher gets it, or without any, one rank.

    It is sent again until a `NoticeSeen` comes back.
    """

    text: str
    time: float = 0
    """When it arose, which tells a repeat from a new line with the same text."""


class NoticeSeen(Message, frozen=True):
    notice: Notice


class Findings(Message, frozen=True):
    """The job's findings. The active rank 0 gets them whenever it may lack the newest."""

    findings: tuple[Finding, ...]
