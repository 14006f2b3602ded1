"""Training loops that lose no work to a restart."""

from nvres.training.resume import Resume
from nvres.training.runner.runner import Runner
from nvres.training.runner.settings import Context, Hooks
from nvres.wire.errors import NvresError

__all__ = ["Context", "Hooks", "NvresError", "Resume", "Runner"]

NvresError.__module__ = __name__  # So that a traceback shows the name to catch it by.
