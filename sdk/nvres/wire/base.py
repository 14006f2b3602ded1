"""The building blocks of messages. A field may be added, with a default, and never removed."""

from typing import Annotated

from msgspec import Meta, Struct

from nvres.wire import limits

Name = Annotated[str, Meta(max_length=limits.NAME_CHARS)]
Line = Annotated[str, Meta(max_length=limits.LINE_CHARS)]
Text = Annotated[str, Meta(max_length=limits.TEXT_CHARS)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Rank = Annotated[int, Meta(ge=0, lt=limits.RANKS)]
Size = Annotated[int, Meta(ge=1, le=limits.RANKS)]
Port = Annotated[int, Meta(ge=1, le=65535)]
ExitCode = Annotated[int, Meta(ge=-255, le=255)]
"""A process that a signal ended has the negative of the signal's number."""
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    """A part of a message."""


class Message(Record, frozen=True, tag=True):
    """Something sent by itself. Its class name is its tag on the wire."""


class Symptom(Message, frozen=True):
    """What a rank has noticed of itself. Control keeps the newest of each class, for detectors."""

    generation: Count
