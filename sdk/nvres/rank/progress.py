"""Tells from the outside whether the training thread is getting anywhere."""

import ctypes
import sys
import traceback
from types import FrameType

_COLLECTIVE_PATHS = (
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/graph.py",
    "/nvres/torch_private/group_restart.py",
    "/nvres/torch_private/gloo_setup.py",
    "/nvres/training/peers.py",
    "/nvres/training/mirror.py",
)
_PLUMBING_PATHS = ("/nvres/launch/", "/nvres/inprocess/", "<frozen runpy>", "/runpy.py")


class BytecodeProbe:
    """Asks the main thread to post a semaphore, which it does only between bytecodes.

    The pending call is plain C, so it can neither raise nor swallow an interrupt.
    """

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        # Never freed: the call may still be pending when the interpreter exits.
        self._semaphore = ctypes.c_void_p(self._libc.calloc(1, 64))
        self._libc.sem_init(self._semaphore, 0, 1)

    def ran(self) -> bool:
        """Whether it ran any bytecode since this last said yes."""
        if self._libc.sem_trywait(self._semaphore) != 0:
            return False
        if ctypes.pythonapi.Py_AddPendingCall(self._libc.sem_post, self._semaphore) != 0:
            self._libc.sem_post(self._semaphore)
        return True


class Progress:
    """Turns samples into the time since anything changed."""

    def __init__(self, now: float) -> None:
        self._marks: object = None
        self._marked_at = self._ran_at = now

    def sample(self, now: float, marks: object, ran_bytecode: bool) -> None:
        if marks != self._marks:
            self._marks, self._marked_at = marks, now
        if ran_bytecode:
            self._ran_at = now

    def still(self, now: float) -> float:
        return max(0.0, now - self._marked_at)

    def idle(self, now: float, strict: bool) -> float:
        return self.still(now) if strict else max(0.0, now - max(self._marked_at, self._ran_at))


def frame_of(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)


def in_collective(frame: FrameType | None) -> bool:
    """Whether the frame is one in which torch waits for other ranks."""
    if frame and frame.f_code.co_filename.endswith(("/threading.py", "/nvres/wire/background.py")):
        return in_collective(frame.f_back)
    return bool(frame and is_collective_path(frame.f_code.co_filename))


def is_collective_path(path: str) -> bool:
    is_disk = "/torch/distributed/checkpoint/" in path
    return not is_disk and any(part in path for part in _COLLECTIVE_PATHS)


def stack_text(frame: FrameType | None) -> str:
    if frame is None:
        return "The training thread has ended.\n"
    frames = traceback.extract_stack(frame)
    own = [each for each in frames[:-1] if not is_plumbing(each.filename)]
    return "".join(traceback.format_list([*own, frames[-1]]))


def is_plumbing(path: str) -> bool:
    """Frames that only start the script or its function."""
    return any(part in path for part in _PLUMBING_PATHS)
