"""See which rank is slow, and restart in place. Importing this package loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nvres import attribution, inprocess, straggler, training
    from nvres.api import init, section, shutdown, step, watch
    from nvres.auto.startup import attach
    from nvres.training import Resume, Runner

__version__ = "0.1.0"

__all__ = [
    "Resume",
    "Runner",
    "attach",
    "attribution",
    "init",
    "inprocess",
    "section",
    "shutdown",
    "step",
    "straggler",
    "training",
    "watch",
]

_SUBPACKAGES = ("attribution", "inprocess", "straggler", "training")
_HOMES = {"Resume": "nvres.training", "Runner": "nvres.training", "attach": "nvres.auto.startup"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nvres' has no attribute {name!r}")
    if name in _SUBPACKAGES:
        return importlib.import_module(f"nvres.{name}")
    home = importlib.import_module(_HOMES.get(name, "nvres.api"))
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
