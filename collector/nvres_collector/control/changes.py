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
        self._undo: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def set(self, record: Struct, location: Location | None, fields: dict[str, Any]) -> bool:
        """Returns whether any of the fields had another value."""
        changed = {}
        for name, value in fields.items():
            if (old := getattr(record, name)) != value:
                self._undo.append((force_setattr, (record, name, old)))
                force_setattr(record, name, value)
                changed[name] = value
        if changed:
            self._note(location, changed)
        return bool(changed)

    def put(
        self, table: dict[Any, _Value], location: Location | None, key: _Key, value: _Value | None
    ) -> None:
        self._undo.append((_put, (table, key, table.get(key))))
        _put(table, key, value)
        self._note(location, {key: value})

    def renew_orders(self) -> None:
        self.renews_orders = True
        self.version += 1

    def on_rollback(self, undo: Callable[[], object]) -> None:
        self._undo.append((undo, ()))

    def commit(self) -> None:
        self._undo.clear()
        self.renews_orders = False

    def rollback(self) -> None:
        for undo, arguments in reversed(self._undo):
            undo(*arguments)
        self.commit()

    def _note(self, location: Location | None, values: dict[Any, Any]) -> None:
        self.version += 1
        if location is not None:
            self.unsaved.append(Change(location, values))
            self._undo.append((self.unsaved.pop, ()))


class Part(Struct, frozen=True, omit_defaults=True, dict=True):
    """A piece of decided state. Anyone may read its fields, and only its methods change them."""

    # `attach` sets these on each instance. As ClassVars they are no fields, and are not stored.
    _log: ClassVar[ChangeLog]
    _location: ClassVar[Location | None]

    def attach(self, log: ChangeLog, location: Location | None = None) -> None:
        vars(self).update(_log=log, _location=location)
        for name in self.__struct_fields__ if location is not None else ():
            if isinstance(part := getattr(self, name), Part):
                part.attach(log, (name,))

    def _change(self, **fields: Any) -> None:
        self._log.set(self, self._location, fields)

    def _order(self, **fields: Any) -> None:
        """Changes fields that orders are read from, so that every process gets a new order."""
        if self._log.set(self, self._location, fields):
            self._log.renew_orders()

    def _put(self, table: str, key: _Key, value: object) -> None:
        self._log.put(getattr(self, table), self._at(table), key, value)

    def _at(self, *steps: str | int) -> Location | None:
        return None if self._location is None else self._location + steps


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
