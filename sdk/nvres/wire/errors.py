"""Errors whose message is one line for the user, naming the cause and the fix."""


class NvresError(Exception):
    """Something failed or was refused. Commands print it and exit 1."""


class UsageError(NvresError):
    """The input is wrong. Commands print it and exit 2."""
