"""`nvres doctor` checks this machine, and says how to fix what it finds."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import click

from nvres.wire.errors import NvresError
from nvres.wire.text import counted, plain

Status = Literal["ok", "warn", "fail", "unknown", "skip"]
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}
_STATUS_WIDTH, _TOPIC_WIDTH = 9, 13


@dataclass(frozen=True)
class Result:
    """One line of the report."""

    status: Status
    topic: str
    text: str
    fix: str = ""

    @classmethod
    def of_error(cls, status: Status, topic: str, error: NvresError) -> "Result":
        cause, _, fix = str(error).partition("; ")
        return cls(status, topic, cause, fix)

    def render(self) -> str:
        status = self.status.ljust(_STATUS_WIDTH)
        if self.status in _COLOURS and not os.environ.get("NO_COLOR"):
            status = click.style(status, fg=_COLOURS[self.status])
        line = f"{status}{self.topic:<{_TOPIC_WIDTH}}{plain(self.text)}"
        indent = " " * (_STATUS_WIDTH + _TOPIC_WIDTH)
        return f"{line}\n{indent}fix: {plain(self.fix)}" if self.fix else line


def closing_line(counts: Mapping[str, int]) -> str:
    nouns = {"fail": "failure", "warn": "warning", "unknown": "unknown result"}
    parts = [counted(counts[status], noun) for status, noun in nouns.items() if counts.get(status)]
    return ", ".join(parts) + "." if parts else "No problems found."
