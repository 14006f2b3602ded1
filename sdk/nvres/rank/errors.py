"""The exceptions of a restart. Scripts import them from `nvres.inprocess`."""


class RankShouldRestart(BaseException):
    """Raised in the wrapped function at a restart. The function may raise it to ask for one."""
