"""What operators are shown of a job, live or from its journal. No socket, thread or clock."""

from nvres_collector.views.frames import compose
from nvres_collector.views.history import History
from nvres_collector.views.selection import is_problem, select, worst_first

__all__ = ["History", "compose", "is_problem", "select", "worst_first"]
