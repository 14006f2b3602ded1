"""Carries out an agent's `Succession`: starts a collector on this host, or connects to another."""

import os
import socket
from contextlib import suppress
from functools import partial

from nvres.link import locator
from nvres.link.connection import Link
from nvres.link.locator import Locator
from nvres.link.relay import AgentSettings
from nvres.log import warn_once
from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.failover import Claim
from nvres.wire.shared_stores import SharedStore


class CollectorHost:
    def __init__(
        self, settings: AgentSettings, link: Link, finder: Locator, store: SharedStore
    ) -> None:
        self._store, finder.store = store, store.spec
        self._settings, self._link, self._locator = settings, link, finder
        self._listener: socket.socket | None = None

    def reserve_address(self) -> str | None:
        launcher = self._settings.hello.launcher
        assert launcher
        try:
            wanted = Address(launcher.address, self._settings.successor_port)
            self._listener = self._locator.listen(wanted)
        except (OSError, NvresError) as error:
            warn_once("successor", f"this node cannot take over from the collector: {error}")
            return None
        return str(Address(launcher.address, self._listener.getsockname()[1]))

    def settle(self, claim: Claim, *, has_won: bool) -> None:
        assert self._listener
        with self._listener, suppress(OSError):  # A claim without a collector is passed over.
            if has_won:
                self._aim_at(claim)
                self._locator.start_on(self._listener, Address.parse(claim.collector))

    def follow(self, claim: Claim) -> None:
        if claim.number > self._locator.claim:
            self._aim_at(claim)
        self._link.follow_locator()
        key, address = self._locator.job_key, self._locator.fixed
        assert address
        if self._store.spec.kind != "home":
            BackgroundCall(
                partial(discovery.point_to, key, address, claim.number), "connection-file"
            )

    def close(self) -> None:
        assert self._locator.fixed
        withdraw = partial(discovery.withdraw, self._locator.job_key, self._locator.fixed)
        BackgroundCall(withdraw, "connection-file").wait(1)

    def _aim_at(self, claim: Claim) -> None:
        finder = self._locator
        finder.fixed, finder.claim = Address.parse(claim.collector), claim.number
        finder.first_host, finder.store = self._settings.collector.host, self._store.spec
        # What an earlier collector on this host kept is out of date.
        if (backup := locator.backups.pop(finder.job_key, None)) is not None:
            os.close(backup)
