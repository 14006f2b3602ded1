"""The imports of Transformers that a script begins with, which the fork server can make for it.

They take most of a restart. But a script may first set variables that they read, so only those
count that come before any of its own code.
"""

import ast
import sys
from importlib.util import find_spec
from pathlib import Path

from nvres.wire.locations import is_library

PACKAGES = ("accelerate", "datasets", "transformers", "trl")
"""These read no variable of a rank's when imported. Lightning does."""
_MUST_COME_FIRST = "unsloth"


def leading_imports(script: Path) -> list[str]:
    """As statements. Empty if the file is not Python source."""
    try:
        statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    found = []
    for statement in statements:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue  # A docstring.
        packages = _packages_of(statement)
        if not (packages and all(map(_is_harmless, packages))):
            break
        if set(packages) <= set(PACKAGES):
            found.append(ast.unparse(statement))
    return found


def _packages_of(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return [statement.module.partition(".")[0]]
    return []


def _is_harmless(package: str) -> bool:
    """The user's own modules may set variables too."""
    if package in sys.stdlib_module_names:
        return True
    spec = None if package == _MUST_COME_FIRST else find_spec(package)
    return bool(spec and spec.origin and is_library(spec.origin))
