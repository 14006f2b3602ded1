"""Reads the ranks' traces, and writes them as one on one clock, in Chrome's JSON."""

import gzip
import os
import re
import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from nvres.wire import profiles
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.profiles import TraceNotes
from nvres.wire.text import plain

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_PROFILERS_OWN = ("Spans", "Traces", "")
"""The made-up processes in which torch's profiler marks its own start and end."""
_MARGIN_NS = 1_000_000
_OWN_START = re.compile(rb'\{"displayTimeUnit":"ms",.*"args":\{"name":"nvres steps"\}', re.DOTALL)
_START_BYTES = 4096
Bounds = tuple[float, float]
_Track = tuple[int | str, int | str]


class Event(Struct, omit_defaults=True, gc=False):
    """Its times are microseconds."""

    ph: str
    name: str = ""
    cat: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: float | None = None
    dur: float | None = None
    id: int | str | None = None
    bp: str | None = None
    s: str | None = None
    args: Raw = Raw()


class _Export(Struct, rename={"events": "traceEvents", "base": "baseTimeNanoseconds"}):
    events: list[Event]
    base: int = 0


@dataclass
class Trace:
    notes: TraceNotes
    events: list[Event]
    base: int
    """The events' times count from this many nanoseconds on the rank's wall clock."""

    def span(self, event: Event) -> tuple[int, int]:
        """In nanoseconds on the rank's wall clock."""
        start = self.base + round((event.ts or 0) * 1000)
        return start, start + round(max(event.dur or 0, 0) * 1000)


def read_notes(rank: int, packed: bytes) -> TraceNotes:
    with _reading(rank):
        return msgspec.json.decode(_unpack(packed)[1], type=TraceNotes)


def read_trace(rank: int, packed: bytes) -> Trace:
    with _reading(rank):
        text, notes = _unpack(packed)
        export = msgspec.json.decode(text.decode(errors="replace"), type=_Export)
        return Trace(msgspec.json.decode(notes, type=TraceNotes), export.events, export.base)


def _unpack(packed: bytes) -> tuple[bytes, bytes]:
    whole = zlib.decompressobj().decompress(packed, 2 * profiles.MOST_TRACE_BYTES)
    text, _, notes = whole.rpartition(b"\0")
    return text, notes


@contextmanager
def _reading(rank: int) -> Iterator[None]:
    try:
        yield
    except (zlib.error, msgspec.DecodeError) as error:
        raise NvresError(
            f"the trace of rank {rank} is damaged ({error}); see that its TMPDIR has room"
        ) from None


def clock_shifts(ahead: Sequence[Bounds]) -> list[tuple[float, float]]:
    """By how much each clock is ahead of the first, and by how much that may be wrong.

    Clocks that may be equal are taken to be. They are one host's, or NTP has set them more
    exactly than a round trip can measure.
    """
    first_least, first_most = ahead[0]
    shifts: list[float] = []
    for least, most in ahead:
        alike = (s for s, (a, b) in zip(shifts, ahead, strict=False) if a <= most and least <= b)
        shifts.append(next(alike, (least + most - first_least - first_most) / 2))
    errors = [
        max(abs(most - first_least - shift), abs(least - first_most - shift))
        for shift, (least, most) in zip(shifts, ahead, strict=True)
    ]
    return list(zip(shifts, [0.0, *errors[1:]], strict=True))


def writable(path: Path) -> Path:
    """The file that `path` means. Raises unless a trace can be put there."""
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise UsageError(f"{path} is not a file; name one for the trace, such as trace.json")
        if target.exists() and not os.access(target, os.W_OK):
            raise UsageError(f"cannot write {path}: it is read-only; choose another file")
        if target.exists() and target.stat().st_size and not _is_own_trace(target):
            raise UsageError(
                f"{path} exists and is not a trace from nvres; choose another file, or remove it"
            )
        (draft := _draft_of(target)).touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another file") from None
    return target


def _is_own_trace(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    with suppress(zlib.error):  # It need not be compressed.
        start = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, _START_BYTES)
    return bool(_OWN_START.match(start))


def _draft_of(path: Path) -> Path:
    return path.with_name(f".nvres-{secrets.token_hex(6)}.part")


@contextmanager
def merging(path: Path, start: int) -> Iterator["Merger"]:
    """The file appears whole or not at all. `start` is the first step's, in nanoseconds."""
    draft, origin = _draft_of(path), start - _MARGIN_NS
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(draft.open("xb"))
            if path.suffix == ".gz":
                file = stack.enter_context(gzip.GzipFile("", "wb", 3, file))
            file.write(b'{"displayTimeUnit":"ms","baseTimeNanoseconds":%d,"traceEvents":[' % origin)
            yield Merger(file, origin)
            file.write(b"\n]}\n")
        draft.replace(path)
    except OSError as error:
        raise NvresError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


class Merger:
    """Numbers processes, threads and flows anew, since those of different ranks collide."""

    def __init__(self, file: Any, origin: int) -> None:
        self._file, self._origin = file, origin
        self._numbers, self._flows = count(1), count(1)
        self._separator = b"\n"

    def add(self, trace: Trace, name: str, ahead: int) -> None:
        """`ahead` is in nanoseconds. It changes the trace's events."""
        origin = self._origin + ahead
        events = [e for e in trace.events if e.ph != "M" and e.pid not in _PROFILERS_OWN]
        gpus = {event.pid for event in events if event.cat in GPU_WORK}
        own = next((event.pid for event in events if event.cat == "cpu_op"), "")
        pids = {own: self._process(name)}
        self._add_notes(trace.notes, pids[own], origin)
        thread_names = _thread_names(trace.events)
        tids: dict[tuple[_Track, int], int] = {}
        flows: dict[object, int] = defaultdict(self._flows.__next__)
        for event, lane in _in_lanes(trace, events):
            track = event.pid, event.tid
            if event.pid not in pids:
                part = f"GPU {event.pid}" if event.pid in gpus else f"process {event.pid}"
                pids[event.pid] = self._process(f"{name}, {part}")
            if (track, lane) not in tids:
                thread = thread_names.get(track, f"thread {event.tid}")
                thread += ", overlapping" if lane else ""
                tids[track, lane] = self._thread(pids[event.pid], thread)
            event.ts = max(trace.span(event)[0] - origin, 0) / 1000
            event.pid, event.tid = pids[event.pid], tids[track, lane]
            if event.id is not None:
                event.id = flows[event.cat, event.id]
            self._write(event)

    def _add_notes(self, notes: TraceNotes, pid: int, origin: int) -> None:
        def add(tid: int, cat: str, name: str, start: int, end: int) -> None:
            # In whole microseconds, so that no rounding makes neighbours overlap.
            start, end = (start - origin) // 1000, (end - origin) // 1000
            self._write(Event("X", name, cat, pid, tid, start, end - start))

        steps = self._thread(pid, "nvres steps")
        for number, (start, end) in enumerate(pairwise(notes.boundaries), notes.after_step + 1):
            add(steps, "nvres_step", f"step {number}", start, end)
        if any(section for _, section in notes.sections):
            sections, last = self._thread(pid, "nvres sections"), notes.boundaries[-1]
            for (start, section), (end, _) in pairwise([*notes.sections, (last, None)]):
                if section and start < min(end, last):
                    add(sections, f"nvres_{section[1]}", section[0], start, min(end, last))

    def _process(self, name: str) -> int:
        pid = next(self._numbers)
        self._describe("process", pid, pid, name)
        return pid

    def _thread(self, pid: int, name: str) -> int:
        tid = next(self._numbers)
        self._describe("thread", pid, tid, name)
        return tid

    def _describe(self, what: str, pid: int, tid: int, name: str) -> None:
        for key, value in (("name", plain(name)), ("sort_index", tid)):
            args = Raw(msgspec.json.encode({key: value}))
            self._write(Event("M", f"{what}_{key}", pid=pid, tid=tid, args=args))

    def _write(self, event: Event) -> None:
        self._file.write(self._separator + msgspec.json.encode(event))
        self._separator = b",\n"


class _Named(Struct):
    name: Any = ""


def _thread_names(events: list[Event]) -> dict[_Track, str]:
    named = (e for e in events if (e.ph, e.name) == ("M", "thread_name") and len(e.args))
    return {(e.pid, e.tid): str(msgspec.json.decode(e.args, type=_Named).name) for e in named}


def _in_lanes(trace: Trace, events: list[Event]) -> Iterator[tuple[Event, int]]:
    """Perfetto drops a slice that overlaps another without nesting, so that gets a further lane."""
    lanes: dict[_Track, list[list[int]]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event.ts or 0, -(event.dur or 0))):
        if event.ph != "X":
            yield event, 0
            continue
        start, end = trace.span(event)
        stacks = lanes[event.pid, event.tid]
        for lane in count():
            if lane == len(stacks):
                stacks.append([])
            ends = stacks[lane]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or end <= ends[-1]:
                ends.append(end)
                yield event, lane
                break
