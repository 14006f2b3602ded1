"""Describes the public names and flags of whichever nvres is installed."""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import re

from nvres_tui.cli import main

HOOKS = (
    "abort completion compose exception finalize health_check initialize monitor_thread "
    "nested_restarter rank_assignment state terminate"
)
MODULES = [
    "nvres",
    "nvres.attribution.straggler",
    "nvres.inprocess",
    *(f"nvres.inprocess.{name}" for name in HOOKS.split()),
    "nvres.straggler",
    "nvres.straggler.reporting",
    "nvres.straggler.statistics",
    "nvres.training",
]
COMMANDS = "collector demo events jobs key report restart stacks status top"


def names():
    """Each function, class and class member, with its parameters if it can be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            for member in _members(value) if inspect.isclass(value) else ():
                method = getattr(value, member, None)
                found[f"{module.__name__}.{name}.{member}"] = _parameters(method)
    return found


def flags():
    found = {}
    for command in COMMANDS.split():
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            main([command, "--help"])
        found[command] = sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", out.getvalue())))
    return found


def _members(kind):
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    ours = [each for each in kind.__mro__ if each.__module__.startswith("nvres")]
    members = {name for each in ours for name in vars(each)}
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in members if not name.startswith("_"))


def _parameters(value):
    """As `name`, `name=` with a default, and with a leading `*` if it has no fixed position."""
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, enum.EnumMeta):
            return [
                "*" * (each.kind > each.POSITIONAL_OR_KEYWORD)
                + each.name
                + "=" * (each.default is not each.empty or each.kind.name.startswith("VAR"))
                for each in inspect.signature(value).parameters.values()
            ]
    return []
