"""A fresh MASTER_PORT for each launch."""

from contextlib import ExitStack

from nvres.wire.address import reserved_port


class MasterPort:
    def __init__(self) -> None:
        self._reservation = ExitStack()
        self._launch: int | None = None
        self._port = 0

    def for_launch(self, launch: int) -> int:
        if launch != self._launch:
            # The last port is let go only afterwards, so that the new one differs from it.
            with self._reservation.pop_all():
                self._port = self._reservation.enter_context(reserved_port())
            self._launch = launch
        return self._port
