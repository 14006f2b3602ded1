import json
from dataclasses import dataclass

import pytest

from nvres_tui.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    def failed_with(self, code, *words):
        """One line on standard error, and nothing else."""
        assert (self.code, self.out, self.err.count("\n")) == (code, "", 1), self
        return all(word in self.err for word in words)


@pytest.fixture
def nvres(capsys):
    """Runs the command in this process, which spares an interpreter's start each time."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main([str(argument) for argument in arguments])
        return Result(exited.value.code, *capsys.readouterr())

    return run
