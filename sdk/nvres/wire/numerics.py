"""What a rank knows of the numbers that it computes."""

from nvres.wire.base import Symptom


class Checksums(Symptom, frozen=True):
    pass


class BadNumbers(Symptom, frozen=True):
    pass
