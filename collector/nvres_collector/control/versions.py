"""The versions that a run's ranks have reported. Its size does not depend on the job's."""

from collections.abc import Iterable

from msgspec import field

from nvres.wire import limits
from nvres_collector.control.changes import Part

HOSTS_NAMED = 5
_MOST_VALUES = 8

HostsByVersion = dict[str, tuple[str, ...]]
"""The first `HOSTS_NAMED` hosts that reported each version of one thing."""


class Versions(Part, frozen=True):
    by_name: dict[str, HostsByVersion] = field(default_factory=dict)

    def note(self, host: str, versions: Iterable[tuple[str, str]]) -> None:
        for name, version in versions:
            known = self.by_name.get(name, {})
            hosts = known.get(version, ())
            if len(hosts) >= HOSTS_NAMED or host in hosts:
                continue
            has_room = len(known) < _MOST_VALUES if known else len(self.by_name) < limits.VERSIONS
            if hosts or has_room:
                self._put("by_name", name, known | {version: (*hosts, host)})
