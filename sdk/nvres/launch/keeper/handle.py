"""The launcher's end of the keeper."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from nvres.launch.keeper.messages import Ended, News, Ready, Request, Started, Will
from nvres.launch.keeper.server import serve
from nvres.launch.worker.program import Program


def fork() -> "Keeper | Program":
    """Returns a `Keeper` here, and in each warm worker what it is to run."""
    ours, theirs = Pipe()
    launcher = os.getpid()
    sys.stdout.flush()
    if pid := os.fork():
        theirs.close()
        return Keeper(pid, ours)
    ours.close()
    try:
        if program := serve(theirs, launcher):
            return program
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Keeper:
    def __init__(self, pid: int, pipe: Connection) -> None:
        self.ready = False
        self.alive = True
        self._pid, self._pipe = pid, pipe
        self._workers: dict[int, int] = {}

    def fileno(self) -> int:
        return self._pipe.fileno()

    def ask(self, request: Request) -> None:
        with suppress(OSError):  # `exits` notices its death.
            self._pipe.send(request)

    def exits(self) -> list[Ended]:
        """Those since the last call. Never blocks."""
        ended = []
        try:
            while self.alive and self._pipe.poll():
                news: News = self._pipe.recv()
                match news:
                    case Ready():
                        self.ready = True
                    case Started():
                        self._workers[news.incarnation] = news.pid
                    case Ended():
                        self._workers.pop(news.incarnation, None)
                        ended.append(news)
        except (EOFError, OSError):
            self.alive = False
            # The kernel has killed the workers along with it, but not their children.
            for pid in self._workers.values():
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
        return ended

    def close(self) -> None:
        """Returns when nothing that it started is left."""
        if self.ready:
            self.ask(Will())
        else:
            os.kill(self._pid, signal.SIGKILL)
        self._pipe.close()
        os.waitpid(self._pid, 0)
