"""What the main rank shows: a progress bar, a line for each epoch, and TensorBoard's scalars."""

import os
import sys
from typing import Any

from tqdm import tqdm

from nvres.wire.errors import NvresError


class Display:
    def __init__(self, *, prints: bool, tensorboard: str | os.PathLike[str] | None) -> None:
        self._prints = prints
        self._bar: tqdm[Any] | None = None
        self._board: Any = None
        if tensorboard is not None:
            try:
                from torch.utils.tensorboard.writer import SummaryWriter
            except ImportError:
                raise NvresError("tensorboard= needs: pip install 'nvres[tensorboard]'") from None
            self._board = SummaryWriter(os.fspath(tensorboard))

    def begin(self, title: str, total: int | None, done: int = 0) -> None:
        self._end_bar()
        if self._prints:
            # In a log file a bar is only noise, so it needs a terminal.
            self._bar = tqdm(desc=title, total=total, initial=done, leave=False, disable=None)

    def batch(self, step: int, metrics: dict[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix(metrics, refresh=False)
            self._bar.update()
        self._record(step, {f"batch/{name}": value for name, value in metrics.items()})

    def summary(self, title: str, step: int, metrics: dict[str, float]) -> None:
        figures = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        self.say(f"{title}: {figures}")
        self._record(step, metrics)

    def say(self, line: str) -> None:
        self._end_bar()
        if self._prints:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._end_bar()
        if self._board:
            self._board.close()

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)

    def _end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
