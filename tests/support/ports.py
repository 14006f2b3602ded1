"""Ports that stay a test's own, however many sockets the tests beside it open."""

from contextlib import ExitStack

from nvres.wire.address import reserved_port

reservations = ExitStack()


def free_port():
    """Connections to it are refused until the test has something listen there."""
    return reservations.enter_context(reserved_port())
