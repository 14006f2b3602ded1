"""Runs the user's program so that it cannot tell this from plain `python -u`."""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Literal, cast

import nvres
from nvres.auto import trainers
from nvres.auto.imports import after_import, call_safely
from nvres.launch import error_file
from nvres.rank import faults
from nvres.rank.runtime import get_runtime
from nvres.wire.errors import NvresError

Kind = Literal["script", "module", "executable"]
_CANNOT_OPEN = 2
_replaced_mains: list[ModuleType] = []


@dataclass(frozen=True)
class Program:
    kind: Kind
    target: str
    arguments: tuple[str, ...] = ()
    watch: bool = True
    keep_progress: bool = False
    python: str = sys.executable

    @property
    def job_name(self) -> str:
        """The file name that the job is named after, unless the user names it."""
        return f"{self.target}.py" if self.kind == "module" else self.target

    def check(self) -> None:
        """A misspelt script is no fault that a restart could fix."""
        if self.kind == "script" and not (Path(self.target).exists() or _is_package(self)):
            raise NvresError(
                f"can't open file {self.target!r}: there is no {Path(self.target).absolute()}; "
                "check the script's path, or use -m for a module"
            )

    def command(self) -> list[str]:
        """The command that runs the program in a new interpreter."""
        if self.kind == "executable":
            return [self.target, *self.arguments]
        watch = "watch" if self.watch else "no-watch"
        keep = "keep-progress" if self.keep_progress else "no-keep-progress"
        words = [self.kind, watch, keep, self.target, *self.arguments]
        return [self.python, "-u", "-m", "nvres.launch.program", *words]

    @classmethod
    def from_arguments(cls, words: Sequence[str]) -> "Program":
        kind, watch, keep, target, *arguments = words
        switches = watch == "watch", keep == "keep-progress"
        return cls(cast(Kind, kind), target, tuple(arguments), *switches)


def set_search_path(program: Program) -> None:
    path = Path(program.target)
    if program.kind == "script" and _is_package(program):
        first = path.absolute()
    elif getattr(sys.flags, "safe_path", False):
        return
    else:
        first = Path.cwd() if program.kind == "module" else path.resolve().parent
    sys.path[0] = str(first)


def run_program(program: Program) -> None:
    set_search_path(program)
    sys.argv = [program.target if program.kind == "script" else "-m", *program.arguments]
    error_file.record_crashes()
    _start_monitoring(program)
    main = _new_main()
    worker = os.getpid()
    try:
        if program.kind == "module":
            runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
        elif _is_package(program):
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            exec(_load(program.target, main), vars(main))
    except BaseException as error:
        # The interpreter still does the exiting, with its codes, `atexit` and joined threads.
        user_frames = _without_our_frames(error.__traceback__)
        if os.getpid() == worker:
            if isinstance(error, SystemExit):
                get_runtime().progress.exit_line = faults.origin(error)
            error_file.record_exception(error.with_traceback(user_frames))
        _print_only(user_frames)
        raise
    finally:
        get_runtime().progress.has_ended = True


def _is_package(program: Program) -> bool:
    """A folder or zip file with a `__main__.py`."""
    return pkgutil.get_importer(program.target) is not None


def _new_main() -> ModuleType:
    _replaced_mains.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    return main


def _load(script: str, main: ModuleType) -> CodeType:
    path = os.path.join(Path.cwd(), script)  # noqa: PTH118 (Python keeps a "./" in it)
    vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
    if sys.version_info < (3, 15):
        vars(main).update(__cached__=None)
    try:
        with Path(path).open("rb") as file:
            if path.endswith(".pyc") and (compiled := pkgutil.read_code(file)):
                return cast(CodeType, compiled)
            source = file.read()
    except OSError as error:
        problem = f"can't open file {path!r}: [Errno {error.errno}] {error.strerror}"
        print(f"{sys.executable}: {problem}", file=sys.stderr)
        error_file.record(problem)
        sys.exit(_CANNOT_OPEN)
    return compile(source, path, "exec", dont_inherit=True)


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return frames


def _print_only(frames: TracebackType | None) -> None:
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook, sys.last_traceback = hook, frames
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show


def _start_monitoring(program: Program) -> None:
    """Does not import torch, since the program may first set variables that torch reads."""
    call_safely(lambda: nvres.init())
    if program.watch:
        after_import("torch", lambda: nvres.watch())
    if program.watch or program.keep_progress:
        trainers.recognise(keep_progress=program.keep_progress)


if __name__ == "__main__":
    run_program(Program.from_arguments(sys.argv[1:]))
