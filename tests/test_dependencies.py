"""pyproject.toml declares what the source imports, and nothing else."""

import ast
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.zygote import ROOT

tomllib = pytest.importorskip("tomllib", reason="it is new in Python 3.11")

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [
    ROOT / path for path in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]
NOT_THIRD_PARTY = {
    *sys.stdlib_module_names,
    "annotationlib",
    "sitecustomize",
    *(path.name for path in PACKAGES),
}
PROGRAMS = {"py-spy"}


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


@pytest.fixture(scope="module")
def imported():
    """Each third-party module that the source imports, with the distributions that have it."""
    files = (path for package in PACKAGES for path in package.rglob("*.py"))
    modules = {name.partition(".")[0] for path in files for name in imports_of(path)}
    providers = metadata.packages_distributions()
    return {name: names(providers.get(name, [name])) for name in modules - NOT_THIRD_PARTY}


def test_all_that_is_imported_is_declared(imported):
    declared = names(SETTINGS["project"]["dependencies"])
    for extra, requirements in SETTINGS["project"]["optional-dependencies"].items():
        if extra not in ("dev", "launchers", "test"):
            declared |= names(requirements)
    assert [module for module, providers in imported.items() if not providers & declared] == []


def test_every_dependency_is_imported_or_run(imported):
    assert names(SETTINGS["project"]["dependencies"]) - set().union(*imported.values()) == PROGRAMS
