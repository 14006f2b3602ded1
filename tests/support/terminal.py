"""The `nvres` command as a real process on a real pseudo-terminal."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

_ESCAPES = re.compile(r"\x1b\[[0-9;?<>=$ ]*[A-Za-z]")


class Terminal:
    """Without `controlling`, closing the terminal sends no SIGHUP, as under setsid or nohup."""

    def __init__(self, *arguments, size=(80, 24), env=None, controlling=True):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        unset = ("NO_COLOR", "COLORTERM", "COLUMNS", "LINES", "PYTHONIOENCODING")
        usual = {name: value for name, value in os.environ.items() if name not in unset}
        self.process = subprocess.Popen(
            ["setsid", *["--ctty"] * controlling, sys.executable, "-m", "nvres_tui", *arguments],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=usual | {"TERM": "xterm-256color", "PYTHONUTF8": "1"} | (env or {}),
        )
        os.close(slave)
        self.output = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    @property
    def text(self):
        return _ESCAPES.sub("", self.output.decode(errors="replace"))

    def read(self, seconds):
        """Whatever comes first within this time."""
        if self._master is not None and select.select([self._master], [], [], seconds)[0]:
            try:
                self.output += os.read(self._master, 1 << 20)
            except OSError:  # The process has closed its side.
                self.hang_up()

    def sees(self, text, seconds=120):
        """Among what was written since the last key."""
        deadline = time.monotonic() + seconds
        while text not in self.text:
            waiting = self._master is not None and time.monotonic() < deadline
            assert waiting, f"never saw {text!r} in:\n{self.text[-4000:]}"
            self.read(0.1)

    def type(self, keys):
        self.output = b""
        os.write(self._master, keys.encode())

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def wait(self, seconds=120):
        """The exit code."""
        deadline = time.monotonic() + seconds
        while self._master is not None and time.monotonic() < deadline:
            self.read(0.1)
        return self.process.wait(max(1, deadline - time.monotonic()))
