"""The keeper: the launcher's child, and the parent of all workers on a node.

It imports torch once and forks workers from itself. Because it outlives a launcher that gets
SIGKILL, and adopts every orphan, it also sees to it that nothing is left running.
"""

from nvres.launch.keeper.handle import Keeper, fork

__all__ = ["Keeper", "fork"]
