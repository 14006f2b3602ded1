"""The last lines of a job that has failed."""

import sys
from contextlib import suppress

from nvres.wire.nodes import Outcome
from nvres.wire.text import fold_stack, plain_lines


def say(outcome: Outcome) -> None:
    with suppress(OSError):  # The terminal may be what has gone.
        print(plain_lines(f"nvres: {outcome.summary}\n{outcome.advice}".rstrip()), file=sys.stderr)
        if outcome.traceback:
            print(plain_lines(fold_stack(outcome.traceback).rstrip()), file=sys.stderr)
