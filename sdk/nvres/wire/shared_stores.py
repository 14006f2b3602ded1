"""The two kinds of store for a job whose collector can move: the shared home, and etcd."""

import base64
import hmac
import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nvres.wire.discovery import home, private_folder, refresh
from nvres.wire.failover import StoreError, StoreSpec
from nvres.wire.keys import Keys

FOLDER = "jobs"
_KEPT_SECONDS = 7 * 86_400
"""After its last write, for an old collector that wakes to find that it has been replaced."""
_ETCD_SECONDS = 2
_SIGNATURE_BYTES = 32


def open_store(spec: StoreSpec, keys: Keys) -> "FolderStore | EtcdStore":
    return FolderStore(spec.job_key) if spec.kind == "home" else EtcdStore(spec, keys)


class FolderStore:
    """Only `set_up` makes its folder. A deleted one must not come back without its claims."""

    def __init__(self, job_key: str) -> None:
        self._folder = home() / FOLDER / job_key

    def set_up(self) -> None:
        with self._errors():
            for old in private_folder(FOLDER).iterdir():
                with suppress(OSError):
                    if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                        shutil.rmtree(old) if old.is_dir() else old.unlink()
            (self._folder / "log").mkdir(parents=True)

    def create(self, name: str, value: bytes) -> bool:
        with self._errors(), self._draft(name, value) as draft:
            with suppress(FileExistsError):
                os.link(draft, self._folder / name)
            # NFS may repeat a request that has worked, and then reports that the name is taken.
            return draft.samefile(self._folder / name)

    def put(self, name: str, value: bytes) -> None:
        with self._errors(), self._draft(name, value) as draft:
            draft.replace(self._folder / name)

    def get(self, name: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return None

    def names(self, folder: str = "") -> list[str]:
        with self._errors():
            if not self._folder.exists():
                refresh(self._folder.parent)
            return [path.name for path in (self._folder / folder).iterdir()]

    def delete(self, name: str) -> None:
        with self._errors():
            (self._folder / name).unlink(missing_ok=True)

    @contextmanager
    def _draft(self, name: str, value: bytes) -> Iterator[Path]:
        draft = (self._folder / name).with_name(f"draft-{secrets.token_hex(8)}")
        try:
            draft.write_bytes(value)  # Closing it sends it to the file server.
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"{self._folder}: {error.strerror}") from None


class EtcdStore:
    """Through the API that torchelastic uses. Others may write there too, so values are signed."""

    def __init__(self, spec: StoreSpec, keys: Keys) -> None:
        self._spec, self._secret = spec, keys.control and keys.control.private
        self._folder, self._urls = f"/nvres/{spec.job_key}", deque(spec.urls)
        self._client: Any = None
        self._renew_at = 0.0

    def members(self) -> tuple[str, ...]:
        with self._connection() as client:
            return tuple(dict.fromkeys([*self._urls, *client.machines]))

    def set_up(self) -> None:
        with self._connection() as client:
            client.write(self._folder, None, dir=True, ttl=_KEPT_SECONDS)

    def create(self, name: str, value: bytes) -> bool:
        # Two who claim differ in their addresses, so this also sees through a repeated request.
        with self._connection() as client, suppress(_etcd().EtcdAlreadyExist):
            client.write(f"{self._folder}/{name}", self._sign(name, value), prevExist=False)
        return self.get(name) == value

    def put(self, name: str, value: bytes) -> None:
        with self._connection() as client:
            if time.monotonic() >= self._renew_at:
                client.write(self._folder, None, dir=True, ttl=_KEPT_SECONDS, prevExist=True)
                self._renew_at = time.monotonic() + 3600
            client.write(f"{self._folder}/{name}", self._sign(name, value))

    def get(self, name: str) -> bytes | None:
        with self._connection() as client, suppress(_etcd().EtcdKeyNotFound):
            text = client.read(f"{self._folder}/{name}", quorum=True).value
            value = base64.b64decode(text)[_SIGNATURE_BYTES:]
            # A view-only key cannot check, and only ever reads where to connect.
            if self._secret and not hmac.compare_digest(text, self._sign(name, value)):
                raise StoreError(f"{name} was not written with this job's key")
            return value
        return None

    def names(self, folder: str = "") -> list[str]:
        with self._connection() as client, suppress(_etcd().EtcdKeyNotFound):
            found = client.read(f"{self._folder}/{folder}", quorum=True).leaves
            return [each.key.rpartition("/")[2] for each in found if not each.dir]
        return []

    def delete(self, name: str) -> None:
        with self._connection() as client, suppress(_etcd().EtcdKeyNotFound):
            client.delete(f"{self._folder}/{name}")

    def _sign(self, name: str, value: bytes) -> str:
        assert self._secret
        signed = f"{self._folder}/{name}\0".encode() + value
        return base64.b64encode(hmac.digest(self._secret, signed, "sha256") + value).decode()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """After a failure, the next call goes to the next member."""
        url, spec = urlsplit(self._urls[0]), self._spec
        try:
            self._client = self._client or _etcd().Client(
                url.hostname,
                url.port,
                protocol=url.scheme,
                read_timeout=_ETCD_SECONDS,
                cert=spec.cert if len(spec.cert) > 1 else "".join(spec.cert) or None,
                ca_cert=spec.ca_cert,
            )
            yield self._client
        except Exception as error:  # The client lets its HTTP library's errors through.
            self._client = None
            self._urls.rotate(-1)
            raise StoreError(f"{url.geturl()}: {str(error)[:200]}") from None


def _etcd() -> Any:
    """Only those who use etcd have its package."""
    import etcd

    return etcd
