"""What the link asks alike of all that speak for a node: a launcher, its keeper, a sentinel."""

from nvres.link.locator import Locator
from nvres.wire.nodes import NodeHello, NodePulse


class NodeParty:
    pulse_seconds = 1.0

    def __init__(self, hello: NodeHello, locator: Locator) -> None:
        self._hello, self._locator = hello, locator

    def introduce(self) -> tuple[NodeHello, Locator]:
        return self._hello, self._locator

    def pulse(self) -> NodePulse:
        return NodePulse()
