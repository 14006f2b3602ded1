"""The SDK's logger. It writes to standard error, at the level in LOGLEVEL."""

import logging
import os

log = logging.getLogger("nvres")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("nvres: %(message)s"))
log.addHandler(_handler)
log.propagate = False
_level = logging.getLevelName(os.environ.get("LOGLEVEL", "WARNING").upper())
log.setLevel(_level if isinstance(_level, int) else logging.WARNING)

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        log.warning("%s", message)
