"""Finds the records of a table that have something in common, without a look at all of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Record = TypeVar("_Record")


class Index(Generic[_Key, _Record]):
    """Records that have changed are filed anew when it is next asked."""

    def __init__(
        self,
        table: Callable[[], Mapping[_Key, _Record]],
        groups_of: Callable[[_Record], tuple[str, ...]],
    ) -> None:
        self._table, self._groups_of = table, groups_of
        self._groups: dict[str, dict[_Key, _Record]] = defaultdict(dict)
        self._filed: dict[_Key, tuple[str, ...]] = {}
        self._changed: dict[_Key, None] | None = None
        """None until it is first asked."""
        self.version = 0

    def note_changes(self, keys: Iterable[_Key]) -> None:
        if self._changed is not None:
            for key in keys:
                self._changed[key] = None
        self.version += 1

    def get(self, group: str) -> list[_Record]:
        return list(self._group(group).values())

    def count(self, group: str) -> int:
        return len(self._group(group))

    def any_of(self, group: str) -> _Record | None:
        return next(iter(self._group(group).values()), None)

    def _group(self, group: str) -> Mapping[_Key, _Record]:
        if self._changed is None or self._changed:
            self._file(self._changed or self._table())
        return self._groups.get(group, {})

    def _file(self, keys: Iterable[_Key]) -> None:
        table, groups = self._table(), self._groups
        for key in keys:
            record, before = table.get(key), self._filed.pop(key, ())
            now: tuple[str, ...] = ()
            if record is not None:
                now = self._filed[key] = self._groups_of(record)
                for group in now:
                    groups[group][key] = record
            for group in before:
                if group not in now:
                    del groups[group][key]
        self._changed = {}
