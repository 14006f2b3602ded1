"""The client with which commands and the dashboard ask a collector."""

import time
from contextlib import suppress
from typing import TypeVar

import zmq

from nvres.wire import codec
from nvres.wire.address import Address, until_resolved
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.failover import Claim, StoreSpec
from nvres.wire.keys import Keys, load_keys
from nvres.wire.session import Refused
from nvres.wire.shared_stores import open_store
from nvres.wire.sockets import Dial

ANSWER_SECONDS = 10.0
_BACK_OFF_SECONDS = 1.0
"""The collector limits the requests in each second."""
_STORE_SECONDS = 6.0
_A = TypeVar("_A")


class Unreachable(NvresError):
    """No answer came. Asking again later may work."""


class Absent(Unreachable):
    """Nothing listens there."""


class WrongKey(NvresError):
    pass


class Refusal(NvresError):
    """The collector answered, and said no."""


class Client:
    """Makes one request at a time, for one thread at a time. It reconnects by itself.

    Given the job's `store`, it also follows a collector that has moved to another host.
    """

    def __init__(
        self, address: Address, keys: Keys | None = None, store: StoreSpec | None = None
    ) -> None:
        self.address, self._store = address, store
        self._keys = keys or load_keys()
        self._dial: Dial | None = None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(
        self,
        request: codec.FromOperator,
        answer_type: type[_A],
        timeout: float = ANSWER_SECONDS,
        connect_timeout: float = ANSWER_SECONDS,
    ) -> _A:
        frame, deadline = codec.encode(codec.Packet(request)), time.monotonic() + timeout
        while True:
            try:
                answer = codec.decode_answer(self._exchange(frame, timeout, connect_timeout))
            except (Unreachable, WrongKey) as error:
                self.close()
                if self._follow():
                    continue
                if self._store and isinstance(error, Unreachable):
                    raise type(error)(
                        f"the collector at {self.address} does not answer; if any node of the job "
                        "lives, it will start another"
                    ) from None
                raise
            except BaseException:
                self.close()  # Or the late answer would pass for the next one.
                raise
            if not (isinstance(answer, Refused) and answer.retry and time.monotonic() < deadline):
                break
            time.sleep(_BACK_OFF_SECONDS)
        if isinstance(answer, Refused):
            raise Refusal(answer.reason)
        if not isinstance(answer, answer_type):
            raise codec.WireError(
                f"the collector at {self.address} answered with {type(answer).__name__}; "
                "install the same nvres on both sides"
            )
        return answer

    def close(self) -> None:
        if self._dial:
            self._dial.close()
            self._dial = None

    def _follow(self) -> bool:
        """Whether the store names a collector at another address."""
        if spec := self._store:
            look = BackgroundCall(lambda: Claim.newest(open_store(spec, self._keys)), "store")
            with suppress(NvresError, TimeoutError):
                if look.result(_STORE_SECONDS).collector not in ("", str(self.address)):
                    self.address = Address.parse(look.result().collector)
                    return True
        return False

    def _connect(self, patience: float) -> Dial:
        """Any failure ends a connection, so a collector that has moved is looked up again."""
        try:
            numeric = until_resolved(self.address.resolved, patience)
            return Dial(zmq.Context.instance(), self.address, self._keys, numeric)
        except NvresError as error:
            raise Absent(str(error)) from None
        except zmq.ZMQError as error:
            raise Absent(f"cannot connect to {self.address} ({error}); check it") from None

    def _exchange(self, frame: bytes, timeout: float, connect_timeout: float) -> bytes:
        dial = self._dial = self._dial or self._connect(min(timeout, connect_timeout))
        poller = zmq.Poller()
        poller.register(dial.monitor, zmq.POLLIN)
        began = time.monotonic()
        sent = accepted = False
        while not (sent and dial.socket.poll(0)):
            news = dial.news()
            accepted = accepted or dial.descriptor is not None or "connected" in news
            if dial.key_is_wrong:
                raise WrongKey(dial.wrong_key_advice())
            if sent and "closed" in news and not dial.socket.poll(0):
                sent = accepted = False  # Every request is safe to repeat.
            left = began + (timeout if accepted else min(timeout, connect_timeout))
            left -= time.monotonic()
            if not accepted and ("absent" in news or left <= 0):
                raise Absent(
                    f"no collector listens at {self.address}; check the address and the job, "
                    f"or run `nvres collector --bind {self.address}` there"
                )
            if left <= 0:
                raise Unreachable(
                    f"{self.address} gave no answer in {timeout:g} s; check that it is an nvres "
                    "collector and that its process is not stopped"
                )
            sent = sent or dial.send(frame)
            poller.register(dial.socket, zmq.POLLIN if sent else zmq.POLLOUT)
            poller.poll(int(left * 1000) + 1)
        return dial.socket.recv()
