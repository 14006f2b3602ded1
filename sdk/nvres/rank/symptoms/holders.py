"""Finds the list or dictionary that keeps a rank's growing memory, and the line that fills it.

It counts what the user's variables hold, twice. That is done on the training thread, since reading
another thread's variables can unbind them under a debugger. tracemalloc is no way to do this:
before Python 3.12.9, stopping it can crash a process whose other threads are at work.
"""

import ast
import inspect
import linecache
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nvres.log import log
from nvres.wire import limits
from nvres.wire.locations import Location, is_library
from nvres.wire.text import clip

_CONTAINERS = (list, dict, deque, set)
_PLAIN = (int, float, str, bytes, type(None), ModuleType, FunctionType)
_MOST_OBJECTS = 20_000
_MOST_DEPTH = 5
_MOST_ITEMS = 64
"""A larger container is counted, and not searched for further ones."""
_ITEMS_WEIGHED = 8
_LEAST_SHARE = 0.2
_SECONDS_BETWEEN_COUNTS, _SECONDS_BETWEEN_SEARCHES = 0.5, 10.0
_ADDING = frozenset(
    {"append", "appendleft", "add", "extend", "insert", "put", "setdefault", "update"}
)


class Holder(NamedTuple):
    name: str | None = None
    location: Location | None = None


class _Name(NamedTuple):
    """A variable, an attribute or a key."""

    text: str
    file: str = ""
    scope: str = ""
    """The function that has the variable, or the class that has the attribute."""
    is_key: bool = False


_Path = tuple[_Name, ...]


class HolderSearch:
    def __init__(self) -> None:
        self.holder: Holder | None = None
        self._lengths: dict[int, int] | None = None
        self._step, self._due, self._searches = 0, 0.0, 0

    def advance(self, now: float, step: int, bytes_a_step: float, on_gpu: bool) -> Holder | None:
        """Call while memory grows. A search takes two calls, and is repeated ever more rarely."""
        if now >= self._due:
            try:
                self._count(now, step, bytes_a_step, on_gpu)
            except Exception:  # The objects are the user's, and may be anything.
                log.debug("cannot search for what keeps memory", exc_info=True)
                self._due = float("inf")
        return self.holder

    def _count(self, now: float, step: int, bytes_a_step: float, on_gpu: bool) -> None:
        before, self._lengths = self._lengths, None
        found = _containers(sys._getframe())
        if before is None:
            self._lengths = {key: _length(each) for key, (each, _) in found.items()}
            self._step, self._due = step, now + _SECONDS_BETWEEN_COUNTS
            return
        self._due = now + _SECONDS_BETWEEN_SEARCHES * 2**self._searches
        self._searches += 1
        grown = bytes_a_step * (step - self._step)
        weighed = [
            (_weight(each, added, grown, on_gpu), paths)
            for key, (each, paths) in found.items()
            if key in before and (added := _length(each) - before[key]) > 0
        ]
        weight, paths = max(weighed, key=lambda pair: pair[0], default=(0, []))
        if paths and weight >= _LEAST_SHARE * grown:
            self.holder = Holder(_spelling(paths[0]), _filling_line(paths))


# What the user's variables hold. None of this calls a method of the user's classes.


def _containers(frame: FrameType | None) -> dict[int, tuple[Any, list[_Path]]]:
    """By id, each with the ways to it. The nearest to a variable are searched first."""
    found: dict[int, tuple[Any, list[_Path]]] = {}
    seen: dict[int, object] = {}
    # A tensor that is referred to from here could not be freed during the search.
    leaves = (*_PLAIN, getattr(sys.modules.get("torch"), "Tensor", int))
    queue: deque[tuple[_Path, object]] = deque(
        ((name,), value) for name, value in _variables(frame) if not issubclass(type(value), leaves)
    )
    while queue:
        path, value = queue.popleft()
        if issubclass(type(value), _CONTAINERS):
            found.setdefault(id(value), (value, []))[1].append(path)
        if id(value) not in seen and len(path) < _MOST_DEPTH and len(seen) < _MOST_OBJECTS:
            seen[id(value)] = value
            queue += (
                ((*path, name), part)
                for name, part in _parts(value)
                if not issubclass(type(part), leaves)
            )
    return found


def _variables(frame: FrameType | None) -> Iterator[tuple[_Name, object]]:
    spaces = {}
    for each, _ in traceback.walk_stack(frame) if frame else ():
        code = each.f_code
        if not is_library(code.co_filename):
            spaces[code.co_filename] = each.f_globals
            for name, value in _locals(each).items():
                yield _Name(name, code.co_filename, code.co_name), value
    for space in map(_attributes, list(sys.modules.values())):
        if isinstance(file := space.get("__file__"), str) and not is_library(file):
            spaces.setdefault(file, space)
    for file, space in spaces.items():
        for name, value in list(space.items()):
            if not name.startswith("__"):
                yield _Name(name, file), value


def _locals(frame: FrameType) -> dict[str, object]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps this copy, and so tensors that the script has let go of.
    # A further reference means that the script has called `locals()`, and may still use it.
    if sys.version_info < (3, 13) and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return variables


def _attributes(value: object) -> dict[str, Any]:
    kind = type(value)
    with suppress(Exception):
        if issubclass(kind, type):
            module = _attributes(sys.modules.get(value.__module__))
            return {} if is_library(module["__file__"]) else dict(vars(value))
        if kind.__dictoffset__:
            return dict(object.__getattribute__(value, "__dict__"))
    return {}


def _parts(value: Any) -> Iterator[tuple[_Name, object]]:
    kind = type(value)
    if issubclass(kind, dict):
        if dict.__len__(value) <= _MOST_ITEMS:
            for key, part in list(dict.items(value)):
                yield _Name(key if type(key) is str else "", is_key=True), part
    elif kind in (list, tuple):
        if len(value) <= _MOST_ITEMS:
            yield from ((_Name("", is_key=True), part) for part in tuple(value))
    elif not issubclass(kind, _PLAIN) and (attributes := _attributes(value)):
        owner = value if issubclass(kind, type) else kind
        file = _attributes(sys.modules.get(owner.__module__)).get("__file__") or ""
        for name, part in attributes.items():
            yield _Name(str(name), file, owner.__name__), part


def _base(container: object) -> Any:
    return next(base for base in _CONTAINERS if issubclass(type(container), base))


def _length(container: object) -> int:
    return int(_base(container).__len__(container))


def _newest(container: Any, count: int) -> list[object]:
    base = _base(container)
    with suppress(RuntimeError):  # The training thread has changed it meanwhile.
        if base is dict:
            return list(islice(reversed(dict.values(container)), count))
        items = base.__iter__(container) if base is set else base.__reversed__(container)
        return list(islice(items, count))
    return []


def _weight(container: object, added: int, grown: float, on_gpu: bool) -> float:
    """The bytes that the new items hold, of the `grown` that are to be explained."""
    items = _newest(container, min(added, _ITEMS_WEIGHED))
    sizes = [_size(item, on_gpu, _MOST_DEPTH) for item in items]
    weight = added * sum(size for size, _ in sizes) / max(len(sizes), 1)
    # What a tensor's graph holds cannot be weighed, and is the likeliest cause if nothing else is.
    return max(weight, _LEAST_SHARE * grown) if any(graph for _, graph in sizes) else weight


def _size(value: Any, on_gpu: bool, depth: int) -> tuple[float, bool]:
    """Its bytes, and whether it holds a tensor with a graph."""
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        with suppress(Exception):  # Not every tensor has a storage.
            size = value.untyped_storage().nbytes() if value.is_cpu != on_gpu else 0
            return size, value.grad_fn is not None
    elif issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return (0 if on_gpu else value.nbytes), False
    elif kind in (str, bytes, bytearray, int, float):
        return (0 if on_gpu else sys.getsizeof(value)), False
    elif depth and not issubclass(kind, (type, *_PLAIN)):
        whole = list(value) if kind is tuple else value
        whole = whole if issubclass(type(whole), _CONTAINERS) else _attributes(whole)
        parts = [_size(part, on_gpu, depth - 1) for part in _newest(whole, _ITEMS_WEIGHED)]
        mean = sum(size for size, _ in parts) / max(len(parts), 1)
        return mean * _length(whole), any(graph for _, graph in parts)
    return 0, False


def _spelling(path: _Path) -> str:
    words = (f"[{n.text or ...!r}]" if n.is_key else f".{n.text}" for n in path)
    return clip("".join(words)[1:].replace("Ellipsis", "..."), limits.NAME_CHARS)


# The line that fills it.


class _Addition(NamedTuple):
    location: Location
    name: str
    """The variable or attribute that it adds to."""
    keys: frozenset[object]
    scopes: tuple[str, ...]


def _filling_line(paths: list[_Path]) -> Location | None:
    """None unless one line fits best, since a wrong line is worse than none."""
    files = {name.file for path in paths for name in path if name.file}
    additions = [each for file in files if not is_library(file) for each in _additions_in(file)]
    fits: dict[Location, tuple[int, ...]] = {}
    for path in paths:
        keys = {name.text for name in path if name.is_key}
        # A library's container is filled by a call on the user's object, as in `metric.update()`.
        for distance, name in enumerate(each for each in reversed(path) if not each.is_key):
            for each in additions:
                if each.name == name.text:
                    is_own = each.location.file == name.file, name.scope in each.scopes
                    fit = -distance, *is_own, len(keys & each.keys), -len(each.keys - keys)
                    fits[each.location] = max(fit, fits.get(each.location, fit))
    best = [location for location, fit in fits.items() if fit == max(fits.values())]
    return best[0] if len(best) == 1 else None


def _additions_in(file: str) -> Iterator[_Addition]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return
    queue: list[tuple[ast.AST, tuple[str, ...]]] = [(tree, ("<module>",))]
    for node, scopes in queue:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            scopes = (*scopes, node.name)
        queue += ((child, scopes) for child in ast.iter_child_nodes(node))
        if (target := _added_to(node)) and scopes[-1] != "__init__":
            keys = {each.value for each in ast.walk(target) if isinstance(each, ast.Constant)}
            line = Location(
                clip(file, limits.LINE_CHARS), target.lineno, clip(scopes[-1], limits.NAME_CHARS)
            )
            yield _Addition(line, _name_of(target), frozenset(keys), scopes)


def _added_to(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDING:
            return target
        case ast.Subscript(value=target, ctx=ast.Store()):
            return target
        case ast.AugAssign(target=target):
            return target
    return None


def _name_of(target: ast.expr) -> str:
    match target:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner)):
            return _name_of(inner)
    return ""
