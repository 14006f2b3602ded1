"""The first thing that every Python runs under `nvres exec`, be it pip or a rank.

So it imports nothing until torch is asked for, and uses no syntax that Python 3.6 lacks.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _BeforeTorch:
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self not in sys.meta_path:
            return None
        # The import that is under way goes on through the old list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        try:
            from nvres.auto.startup import attach

            attach()
        except Exception as error:
            _complain(f"{sys.executable} cannot load it ({error!r}); install nvres there")
        from importlib.util import find_spec

        return find_spec(name)


def _complain(problem: str) -> None:
    """`nvres exec` says it once for all processes, if it runs on this host."""
    import json
    import socket

    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
            caller.connect("\0nvres/exec/" + json.loads(os.environ["NVRES_EXEC"])["id"])
            caller.send(json.dumps({"problem": problem}).encode())
    except (OSError, LookupError, ValueError):
        sys.stderr.write(f"nvres: the command runs without nvres: {problem}\n")


def _run_the_users_own() -> None:
    folder = os.path.dirname(__file__)  # noqa: PTH120 (pathlib takes long to import)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop(__name__)
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _BeforeTorch())
_run_the_users_own()
