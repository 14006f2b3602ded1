"""The interrupt, under the name that scripts import it by."""

__all__ = ["RankShouldRestart"]


class RankShouldRestart(BaseException):
    """Raised in the wrapped function at a restart. The function may raise it to ask for one."""
