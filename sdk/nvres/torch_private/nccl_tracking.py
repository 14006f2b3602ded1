"""Has torch's NCCL watchdog track which collectives the device has started and completed.

Imports no torch, because torch reads these variables once, when it makes its first group.
"""

import os
import re
import sys

# Each with its names, of which torch prefers the first and warns of the second.
TIMING = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
BUFFER_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
DEFAULTS = {TIMING: "1", BUFFER_SIZE: "2000"}

_TIMING_SPARES_CAPTURE = (2, 9)
"""Before, the watchdog queries start events in a way that breaks a CUDA graph's capture."""


def ask_for_progress() -> None:
    """Call before any group is created."""
    os.environ.update(missing_variables())


def missing_variables() -> dict[str, str]:
    """The defaults for which the user has set no value, under either name."""
    unset = [names for names in DEFAULTS if not any(name in os.environ for name in names)]
    if TIMING in unset and _torch_version() < _TIMING_SPARES_CAPTURE:
        unset.remove(TIMING)
    return {names[0]: DEFAULTS[names] for names in unset}


def _torch_version() -> tuple[int, ...]:
    """Empty if torch is not installed."""
    text = getattr(sys.modules.get("torch"), "__version__", None)
    if text is None:
        from importlib import metadata  # Slow to import, and seldom needed.

        try:
            text = metadata.version("torch")
        except metadata.PackageNotFoundError:
            return ()
    return tuple(map(int, re.findall(r"\d+", str(text))[:2]))
