"""The pauses that a rank has had between its steps."""

from nvres.wire.base import Symptom


class Stalls(Symptom, frozen=True):
    pass
