"""How decided state moves: by changes, which are logged so that they can be undone or replayed.

Records of decided state are frozen, so an assignment fails. `ChangeLog` alone writes to them.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

from msgspec import Struct, msgpack
from msgspec.structs import force_setattr

from nvres_collector.control.index import Index

Location = tuple[str | int | tuple[int, ...], ...]
"""The fields and keys that lead from the job's state to a record or a mapping in it. A tuple of
keys leads to each of them."""
_Key = TypeVar("_Key", str, int)
_Value = TypeVar("_Value")


class Change(Struct, frozen=True, array_like=True, gc=False):
    location: Location
    values: dict[Any, Any]
    """By field or key. None removes the entry, so a field that can be None defaults to it."""


class ChangeLog:
    """Applies changes. One without a location can be undone too, but is not journalled."""

    def __init__(self) -> None:
        self.version = 0
        """Rises with every change."""
        self.renews_orders = False
        """Whether the decision under way has changed something that orders are read from."""
        self.unsaved: list[Change] = []
        self.undo: list[tuple[Any, ...]] = []
        """For each change in the decision under way, a function and its arguments."""

    def set(self, record: Struct, location: Location | None, fields: dict[str, Any]) -> bool:
        """Returns whether any of the fields had another value."""
        is_new = False
        for name, value in fields.items():
            if (old := getattr(record, name)) != value:
                self.undo.append((force_setattr, record, name, old))
                force_setattr(record, name, value)
                is_new = True
        if is_new:
            self.version += 1
            if location is not None:
                self.unsaved.append(Change(location, fields))
        return is_new

    def set_each(self, records: Sequence[Struct], name: str, values: Sequence[object]) -> None:
        """The caller has to `journal` that."""
        self.undo.append((_set_each, records, name, list(map(attrgetter(name), records))))
        _set_each(records, name, values)
        self.version += 1

    def journal(self, location: Location, values: dict[Any, Any]) -> None:
        self.unsaved.append(Change(location, values))

    def put(
        self, table: dict[Any, _Value], location: Location | None, key: _Key, value: _Value | None
    ) -> None:
        self.undo.append((_put, table, key, table.get(key)))
        _put(table, key, value)
        self.version += 1
        if location is not None:
            self.unsaved.append(Change(location, {key: value}))

    def renew_orders(self) -> None:
        self.renews_orders = True
        self.version += 1


class Decision:
    """A `with` block whose changes and actions all hold, or none of them if it raises."""

    def __init__(self, log: ChangeLog, actions: list[Any], next_serial: Callable[[], None]) -> None:
        self._log, self._actions, self._next_serial = log, actions, next_serial
        self._changes_before = self._actions_before = 0

    def __enter__(self) -> None:
        self._changes_before, self._actions_before = len(self._log.unsaved), len(self._actions)

    def __exit__(self, error: object, value: object, traceback: object) -> None:
        log = self._log
        if error:
            for undo, *arguments in reversed(log.undo):
                undo(*arguments)
            del log.unsaved[self._changes_before :], self._actions[self._actions_before :]
        elif log.renews_orders:
            self._next_serial()
        log.undo.clear()
        log.renews_orders = False


class Part(Struct, frozen=True, omit_defaults=True, dict=True):
    """A piece of decided state. Anyone may read its fields, and only its methods change them."""

    # `attach` sets these on each instance. As ClassVars they are no fields, and are not stored.
    _log: ClassVar[ChangeLog]
    _location: ClassVar[Location | None]

    def attach(self, log: ChangeLog, location: Location | None = None) -> None:
        vars(self).update(_log=log, _location=location)

    def _change(self, **fields: Any) -> None:
        self._log.set(self, self._location, fields)

    def _change_orders(self, **fields: Any) -> None:
        """Changes fields that orders are read from, so that every process gets a new order."""
        if self._log.set(self, self._location, fields):
            self._log.renew_orders()

    def _put(self, table: str, key: _Key, value: object) -> None:
        if (location := self._location) is not None:
            location += (table,)
        self._log.put(getattr(self, table), location, key, value)

    def _refile(self, index: Index[_Key, Any], keys: list[_Key]) -> None:
        """For records that have changed, and will again if the decision is undone."""
        index.note_changes(keys)
        self._log.undo.append((index.note_changes, keys))


def replay(entries: Iterable[bytes]) -> Any:
    """A whole state and then lists of changes, all encoded, give the last state as plain data."""
    entries = iter(entries)
    state = msgpack.decode(next(entries, b""))
    for entry in entries:
        for change in msgpack.decode(entry, type=list[Change]):
            tables = [state]
            for step in change.location:
                keys = step if isinstance(step, tuple) else (step,)
                tables = [table.setdefault(key, {}) for table in tables for key in keys]
            for table in tables:
                for key, value in change.values.items():
                    _put(table, key, value)
    return state


def _set_each(records: Sequence[Struct], name: str, values: Sequence[object]) -> None:
    for record, value in zip(records, values, strict=True):
        force_setattr(record, name, value)


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
