"""The `nvres` command, called in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

from nvres_tui.cli import main


def nvres(*words):
    """The exit code, standard output and standard error."""
    # click keeps each stream that it has written to, so only closing frees the text.
    with io.StringIO() as out, io.StringIO() as err, redirect_stdout(out), redirect_stderr(err):
        try:
            main(list(words))
        except SystemExit as leaving:
            return leaving.code or 0, out.getvalue(), err.getvalue()
        return 0, out.getvalue(), err.getvalue()


def status(*job):
    """`nvres status --json`, or an empty dict while there is no job."""
    code, out, _ = nvres("status", *job, "--json")
    return json.loads(out) if code == 0 else {}


def final_status(job):
    job.until(lambda: status().get("state") in ("finished", "failed"))
    return status()
