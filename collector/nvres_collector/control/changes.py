"""How decided state moves: by changes, which are logged so that they can be undone or replayed.

Records of decided state are frozen, so an assignment fails. `ChangeLog` alone writes to them.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

from msgspec import Struct, msgpack
from msgspec.structs import force_setattr

Location = tuple[str | int, ...]
"""The fields and keys that lead from the job's state to a record or a mapping in it."""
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


def replay(entries: Iterable[bytes]) -> Any:
    """A whole state and then lists of changes, all encoded, give the last state as plain data."""
    entries = iter(entries)
    state = msgpack.decode(next(entries, b""))
    for entry in entries:
        for change in msgpack.decode(entry, type=list[Change]):
            table = state
            for step in change.location:
                table = table.setdefault(step, {})
            for key, value in change.values.items():
                _put(table, key, value)
    return state


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
