"""Reads a folder of flight-recorder dumps, as plain data. Nothing in a file is ever run."""

import io
import json
import pickle
import re
import resource
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil

from nvres.wire import flight_recorder, limits
from nvres.wire.errors import UsageError
from nvres.wire.hangs import Recording
from nvres.wire.text import clip, counted, name_ranks, size
from nvres.wire.views import Finding
from nvres_collector.diagnosis.hangs import explain_recordings

_DUMP_NAME = re.compile(r"(.*?)([0-9]+)(\.(pkl|pickle|json|dump|trace|fr|bin|dat))?", re.I)
_LOG_PREFIX = re.compile(r"(\b|_)(log|stdout|stderr)[._-]?$|\.(out|err|txt)\.", re.I)
"""Logs are numbered too, as in "stderr_3" and "train.log.1"."""
_MOST_BYTES = 128 * 10**6
"""torch's usual 2,000 entries take about 1 MB."""
_SPARE_MEMORY = 256 * 10**6
_MEMORY_PER_BYTE = 32
_MOST_NAMED = 8


@dataclass
class Dumps:
    """What a folder's dumps show."""

    ranks: tuple[int, ...]
    """Those whose dump was used."""
    missing: tuple[int, ...]
    """Those that have no dump that can be used."""
    finding: Finding | None
    notes: list[str] = field(default_factory=list)


class _PlainData(pickle.Unpickler):
    """A pickle can call only what one of these two methods has given it."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")

    def persistent_load(self, _: object) -> NoReturn:
        raise pickle.UnpicklingError("it asks for a stored object, and only plain data is read")


def explain_folder(folder: Path) -> Dumps:
    """Raises `UsageError` unless the folder has a dump that can be used, and one run's only."""
    recordings: dict[int, Recording] = {}
    unusable: dict[int, str] = {}
    for rank, paths in sorted(_files_by_rank(folder).items()):
        found, problems = _read_all(paths)
        if len(found) > 1:
            first, second, *_ = (path.name for path in found)
            raise UsageError(
                f"{first} and {second} in {folder} are both dumps of rank {rank}; "
                "keep one dump of each rank, all from the same hang"
            )
        if found:
            (recordings[rank],) = found.values()
        else:
            unusable[rank] = "; ".join(problems)
    if not recordings:
        raise UsageError(f"no dump in {folder} can be read: {next(iter(unusable.values()))}")
    finding, listed = explain_recordings(recordings)
    # Ranks are numbered without gaps, also where the dumps list no group that shows it.
    missing = sorted({*listed, *range(max(recordings))} - recordings.keys())
    return Dumps(tuple(recordings), tuple(missing), finding, _notes(missing, unusable))


def _notes(missing: list[int], unusable: dict[int, str]) -> list[str]:
    damaged = [f"rank {rank} is left out: {why}" for rank, why in unusable.items()]
    notes = damaged[:_MOST_NAMED]
    if more := list(unusable)[_MOST_NAMED:]:
        notes.append(f"{counted(len(more), 'more dump')} cannot be read, of {name_ranks(more)}")
    if absent := [rank for rank in missing if rank not in unusable]:
        notes.append(f"the dump is missing for {name_ranks(absent, most_runs=64)}")
    return notes


def _files_by_rank(folder: Path) -> dict[int, list[Path]]:
    files = defaultdict(list)
    try:
        for path in sorted(folder.iterdir()):
            name = _DUMP_NAME.fullmatch(path.name)
            if not name or _LOG_PREFIX.search(name[1]) or int(name[2]) >= limits.RANKS:
                continue
            if path.is_file():  # Reading a pipe would block.
                files[int(name[2])].append(path)
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder} ({error.strerror})") from None
    if not files:
        raise UsageError(
            f"{folder} holds no flight-recorder dump; name the folder whose files end in "
            "their rank, such as trace_0 or trace_0.json (TORCH_FR_DUMP_TEMP_FILE sets it)"
        )
    return files


def _read_all(paths: list[Path]) -> tuple[dict[Path, Recording], list[str]]:
    """The files that are dumps, and what is wrong with each of the others."""
    found, problems = {}, []
    for path in paths:
        try:
            found[path] = _read(path)
        except OSError as error:
            problems.append(f"{path.name} cannot be read ({error.strerror})")
        except ValueError as error:
            problems.append(f"{path.name} {clip(str(error), 200)}")
    return found, problems


def _read(path: Path) -> Recording:
    length = path.stat().st_size
    if length > _MOST_BYTES:
        raise ValueError(f"is too large ({size(length)}, and the limit is {size(_MOST_BYTES)})")
    if not (data := path.read_bytes()):
        raise ValueError("is empty")
    try:
        with _memory_limit(_SPARE_MEMORY + _MEMORY_PER_BYTE * length):
            is_json = data.lstrip().startswith(b"{")
            dump = json.loads(data) if is_json else _PlainData(io.BytesIO(data)).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = str(error) or type(error).__name__
        raise ValueError(f"is truncated, damaged or no dump ({cause})") from None
    try:
        return flight_recorder.parse(dump)
    except ValueError as error:
        raise ValueError(f"is damaged or no dump ({error})") from None


@contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    """One wrong byte in a pickle can be an index for which the unpickler fills many gigabytes."""
    soft, hard = before = resource.getrlimit(resource.RLIMIT_AS)
    wanted = psutil.Process().memory_info().vms + more_bytes
    if soft == resource.RLIM_INFINITY or wanted < soft:
        resource.setrlimit(resource.RLIMIT_AS, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
