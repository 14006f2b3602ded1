"""The two kinds of store for a job whose collector can move: the shared home, and etcd."""

import base64
import hmac
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from nvres.wire.discovery import home, private_folder, refresh
from nvres.wire.failover import StoreError, StoreSpec
from nvres.wire.keys import Keys

FOLDER = "jobs"
_KEPT_SECONDS = 7 * 86_400
"""After its last write, for an old collector that wakes to find that it has been replaced."""
_ETCD_SECONDS = 2
_SIGNATURE_BYTES = 32
_T = TypeVar("_T")


def open_store(spec: StoreSpec, keys: Keys) -> "SharedStore":
    return FolderStore(spec.job_key) if spec.kind == "home" else EtcdStore(spec, keys)


class FolderStore:
    """Only `set_up` makes its folder. A deleted one must not come back without its claims.

    It relies on NFS's promises that a closed file is on the server, and that opening a folder shows
    its changes. A mount with `nocto` gives neither.
    """

    def __init__(self, job_key: str) -> None:
        self.spec, self._folder = StoreSpec("home", job_key), home() / FOLDER / job_key

    def set_up(self) -> None:
        with self._errors():
            for old in private_folder(FOLDER).iterdir():
                with suppress(OSError):
                    if old.is_symlink():
                        if not old.exists():
                            old.unlink()
                    elif time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                        shutil.rmtree(old)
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
            with suppress(FileNotFoundError):
                return [path.name for path in (self._folder / folder).iterdir()]
            return []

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
        self.urls = spec.urls
        """The member that answered last comes first."""
        self._spec, self._secret = spec, keys.control and keys.control.private
        self._folder = f"/nvres/{spec.job_key}"
        self._clients: dict[str, Any] = {}
        self._renew_at = 0.0

    @property
    def spec(self) -> StoreSpec:
        return replace(self._spec, urls=self.urls)

    def members(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys([*self.urls, *(self._ask(lambda client: client.machines) or ())])
        )

    def set_up(self) -> None:
        self._write("", None, dir=True, ttl=_KEPT_SECONDS)

    def create(self, name: str, value: bytes) -> bool:
        self._write(name, self._sign(name, value), prevExist=False)
        # Two who claim differ in their addresses, so this also sees through a repeated request.
        return self.get(name) == value

    def put(self, name: str, value: bytes) -> None:
        if time.monotonic() >= self._renew_at:
            self._write("", None, dir=True, ttl=_KEPT_SECONDS, prevExist=True)
            self._renew_at = time.monotonic() + 3600
        self._write(name, self._sign(name, value))

    def get(self, name: str) -> bytes | None:
        if (found := self._read(name)) is None:
            return None
        with suppress(ValueError, TypeError):
            value = base64.b64decode(found.value)[_SIGNATURE_BYTES:]
            # A view-only key cannot check, and only ever reads where to connect.
            if not self._secret or hmac.compare_digest(found.value, self._sign(name, value)):
                return value
        raise StoreError(f"{name} in {self._spec} was not written with this job's key")

    def names(self, folder: str = "") -> list[str]:
        leaves = found.leaves if (found := self._read(folder)) else ()
        return [each.key.rpartition("/")[2] for each in leaves if not each.dir]

    def delete(self, name: str) -> None:
        self._ask(lambda client: client.delete(f"{self._folder}/{name}"))

    def _sign(self, name: str, value: bytes) -> str:
        assert self._secret
        signed = f"{self._folder}/{name}\0".encode() + value
        return base64.b64encode(hmac.digest(self._secret, signed, "sha256") + value).decode()

    def _read(self, name: str) -> Any:
        return self._ask(lambda client: client.read(f"{self._folder}/{name}", quorum=True))

    def _write(self, name: str, text: str | None, **conditions: object) -> None:
        self._ask(lambda client: client.write(f"{self._folder}/{name}", text, **conditions))

    def _ask(self, request: Callable[[Any], _T]) -> _T | None:
        """Of one member after another. None if the key is missing, or for `create` is not."""
        problem, urls = "", self.urls
        for index, url in enumerate(urls):
            try:
                answer = None
                with suppress(_etcd().EtcdKeyNotFound, _etcd().EtcdAlreadyExist):
                    answer = request(self._client(url))
            except Exception as error:  # The client lets its HTTP library's errors through.
                problem = problem or f"{url}: {str(error)[:200]}"
            else:
                self.urls = urls[index:] + urls[:index]
                return answer
        raise StoreError(problem)

    def _client(self, url: str) -> Any:
        if url not in self._clients:
            parts, cert = urlsplit(url), self._spec.cert
            client = _etcd().Client(
                parts.hostname,
                parts.port,
                protocol=parts.scheme,
                read_timeout=_ETCD_SECONDS,
                cert=cert if len(cert) > 1 else "".join(cert) or None,
                ca_cert=self._spec.ca_cert,
            )
            client.http.connection_pool_kw["retries"] = False  # The next member is a better bet.
            self._clients[url] = client
        return self._clients[url]


SharedStore = FolderStore | EtcdStore


def _etcd() -> Any:
    """Only those who use etcd have its package."""
    import etcd

    return etcd
