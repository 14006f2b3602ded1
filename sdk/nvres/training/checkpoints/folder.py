"""The folder of checkpoints. Each is a folder `step-N/` with torch's files and a manifest.

A checkpoint appears, and disappears, by one rename. Anything unfinished has a hidden name.
"""

import os
import re
import secrets
import shutil
import zlib
from pathlib import Path

import msgspec

from nvres.log import log
from nvres.rank.progress import Progress
from nvres.wire.errors import NvresError

FORMAT = 2
_MANIFEST = "nvres.json"
_NAME = re.compile(r"step-(\d{9,})")
_UNFINISHED = ".unfinished-"
_refused: set[Path] = set()


class Damaged(Exception):
    """A checkpoint is not as it was written."""


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    world_size: int
    files: dict[str, int]
    """The CRC-32 of each file."""


class Folder:
    def __init__(self, path: Path, progress: Progress) -> None:
        self.path, self.progress = path, progress

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step:09d}"

    def prepare(self, generation: int) -> None:
        """Checks that the folder is writable, but only once: a restart must not need the disk."""
        if generation and self.path not in _refused:
            return
        _refused.add(self.path)
        try:
            self._check_is_no_checkpoint()
            self.path.mkdir(parents=True, exist_ok=True)
            probe = self.unfinished()
            probe.mkdir()
            probe.rmdir()
        except OSError as error:
            raise NvresError(
                f"checkpoints can't be written to {self.path} ({error.strerror}); "
                "give Resume a writable folder that all ranks share"
            ) from None
        _refused.remove(self.path)

    def steps(self) -> list[int]:
        """The checkpoints' steps, newest first. Raises OSError if the folder can't be read."""
        try:
            names = [_NAME.fullmatch(entry.name) for entry in self.path.iterdir()]
        except FileNotFoundError:
            return []
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def unfinished(self) -> Path:
        return self.path / f"{_UNFINISHED}{secrets.token_hex(6)}"

    def commit(self, unfinished: Path, step: int, manifest: Manifest) -> None:
        if unseen := [name for name in manifest.files if not (unfinished / name).exists()]:
            raise OSError(f"rank 0 can't see {unseen[0]}; all ranks must share the folder")
        with (unfinished / _MANIFEST).open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        _sync(unfinished)
        if self.of_step(step).exists():
            self._remove(self.of_step(step))
        unfinished.rename(self.of_step(step))
        _sync(self.path)

    def prune(self, keep: int, newest: int) -> None:
        for step in [step for step in self.steps() if step <= newest][keep:]:
            self._remove(self.of_step(step))

    def sweep(self) -> None:
        """Remove what abandoned saves left."""
        for path in list(self.path.glob(f"{_UNFINISHED}*")):
            self._remove(path)

    def set_aside(self, step: int) -> Path:
        """Take a damaged checkpoint out of the rotation, and leave it for its owner to look at."""
        path = self.of_step(step)
        return path.rename(path.with_name(f"{path.name}.damaged-{secrets.token_hex(3)}"))

    def verify(self, checkpoint: Path, manifest: Manifest, rank: int, world_size: int) -> None:
        """Check this rank's share of the files. torch itself loads flipped bits without a word."""
        for name in sorted(manifest.files)[rank::world_size]:
            try:
                if self.checksum(checkpoint / name) != manifest.files[name]:
                    raise Damaged(f"{name} fails its checksum")
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None

    def checksum(self, path: Path) -> int:
        crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                crc = zlib.crc32(block, crc)
                self.progress.copied += len(block)
        return crc

    def _check_is_no_checkpoint(self) -> None:
        """Without this check, a user who names one checkpoint would silently start at step 0."""
        if (self.path / _MANIFEST).exists() or (self.path / ".metadata").exists():
            fix = f"give Resume the folder that holds it, {self.path.parent}, to use the newest"
            raise NvresError(
                f"{self.path} is a checkpoint, and not a folder of checkpoints; "
                f"{f'{fix}, or ' if _NAME.fullmatch(self.path.name) else ''}copy it into an "
                "empty folder as step-N, with its step in nine digits, and give Resume that folder"
            )
        found = (path.parent.name for path in self.path.glob(f"*/{_MANIFEST}"))
        renamed = sorted(n for n in found if not (_NAME.match(n) or n.startswith(_UNFINISHED)))
        if renamed and not self.steps():
            log.warning(
                "training starts at step 0, though %s is a checkpoint; to go on from it, call it "
                "step-N, with its step in nine digits",
                self.path / renamed[-1],
            )

    def _remove(self, path: Path) -> None:
        # Renamed first, so that nobody can commit or load it half removed.
        try:
            shutil.rmtree(path.rename(self.unfinished()), ignore_errors=True)
        except FileNotFoundError:
            return


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        text = (checkpoint / _MANIFEST).read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).format) not in (1, FORMAT):
            raise NvresError(
                f"{checkpoint} has format {version}, and this nvres reads up to {FORMAT}; "
                "upgrade nvres"
            )
        return msgspec.json.decode(text, type=Manifest)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise Damaged(f"{_MANIFEST} is missing or garbled") from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Some network file systems can't sync a folder.
    finally:
        os.close(descriptor)
