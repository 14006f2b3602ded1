"""The process that copies one rank's output to where it was going, and into a ring in memory.

It waits for nothing but the rank and the destination, so it holds the rank up only when the
destination would have. It runs with all signals blocked, and ends when the last writer has gone.
It is started as a bare interpreter, so it may import only the standard library.
"""

import errno
import fcntl
import os
import select
import stat
import struct
import sys
import termios

HEADER = struct.Struct("6q")
"""Its fields are those of `nvres.link.output.Header`."""
ALL_CLOSED = -1
CHUNK_BYTES = 128 * 1024
"""The most that is written to the ring at once. A reader keeps this far ahead of the writer."""
RING_BYTES = 1024 * 1024 + CHUNK_BYTES
_RESIZE_MILLISECONDS = 500
_HUNG_UP = (errno.EPIPE, errno.ECONNRESET)


class _Ring:
    def __init__(self, descriptor: int) -> None:
        """It carries on from a copier that has died, if there was one."""
        self._descriptor, self.closed = descriptor, 0
        header = HEADER.unpack(os.pread(descriptor, HEADER.size, 0))
        _, self._end, _, self.dropped, self.error, _ = header

    def add(self, data: bytes) -> None:
        place = self._end % RING_BYTES
        self._write(data[: RING_BYTES - place], HEADER.size + place)
        self._write(data[RING_BYTES - place :], HEADER.size)
        self._end += len(data)
        self.publish(is_waiting=False)

    def publish(self, *, is_waiting: bool) -> None:
        fields = os.getpid(), self._end, is_waiting, self.dropped, self.error, self.closed
        self._write(HEADER.pack(*fields), 0)

    def _write(self, data: bytes, offset: int) -> None:
        try:
            if data:
                os.pwrite(self._descriptor, data, offset)
        except OSError:
            return  # A shortage of memory must not stop the copying.


class _Stream:
    def __init__(self, source: int, destination: int) -> None:
        self.source, self._destination = source, destination
        self.is_terminal = os.isatty(source)
        self._is_file = stat.S_ISREG(os.fstat(destination).st_mode)
        os.set_blocking(source, False)

    def copy(self, ring: _Ring) -> bool:
        """False when either end has closed. The rank's next write then fails, as it would have."""
        data, is_open = self._read()
        ring.add(data)
        return self._write(data, ring) and is_open

    def follow_size(self) -> None:
        try:
            if self.is_terminal:
                copy_size(self._destination, self.source)
        except OSError:
            return  # The terminal has gone, which the next write shows.

    def close(self) -> None:
        os.close(self.source)
        os.close(self._destination)

    def _read(self) -> tuple[bytes, bool]:
        """Takes all that is there, or in a flood stops at a line's end, so as to split no write."""
        data = b""
        try:
            while len(data) < (CHUNK_BYTES // 2 if data.endswith(b"\n") else CHUNK_BYTES):
                if not (more := os.read(self.source, CHUNK_BYTES - len(data))):
                    return data, False
                data += more
        except OSError as error:
            return data, isinstance(error, BlockingIOError)
        return data, True

    def _write(self, data: bytes, ring: _Ring) -> bool:
        """A pipe mixes the longer writes of several ranks, so these end where a line does."""
        start = 0
        while start < len(data):
            end = len(data)
            if not self._is_file and end - start > select.PIPE_BUF:
                last = data.rfind(b"\n", start, start + select.PIPE_BUF)
                end = last + 1 or data.find(b"\n", start) + 1 or end
            try:
                start += os.write(self._destination, data[start:end])
            except BlockingIOError:
                writable = select.poll()
                writable.register(self._destination, select.POLLOUT)
                writable.poll()
            except OSError as error:
                if error.errno in _HUNG_UP or (self.is_terminal and error.errno == errno.EIO):
                    return False
                # A full disk or a file server's fault may pass, so the next write tries again.
                ring.dropped, ring.error = ring.dropped + len(data) - start, error.errno or 0
                break
        return True


def copy_size(terminal: int, to: int) -> None:
    fcntl.ioctl(to, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def _run(ring: _Ring, streams: dict[int, _Stream]) -> None:
    readable = select.poll()
    for source in streams:
        readable.register(source, select.POLLIN)
    sources = list(streams)
    has_terminal = any(stream.is_terminal for stream in streams.values())
    while streams:
        ring.publish(is_waiting=True)
        ready = readable.poll(_RESIZE_MILLISECONDS if has_terminal else None)
        ring.publish(is_waiting=False)
        for stream in streams.values():
            stream.follow_size()
        for source, _ in ready:
            if not streams[source].copy(ring):
                readable.unregister(source)
                streams.pop(source).close()
                ring.closed |= 1 << sources.index(source)
    ring.closed = ALL_CLOSED
    ring.publish(is_waiting=True)


def _main(how: str, ring: int, ends: list[int]) -> None:
    streams = {ends[n]: _Stream(ends[n], ends[n + 1]) for n in range(0, len(ends), 2)}
    if how == "child" or os.fork() == 0:
        _run(_Ring(ring), streams)
    os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[2], int(sys.argv[3]), [int(word) for word in sys.argv[4:]])
