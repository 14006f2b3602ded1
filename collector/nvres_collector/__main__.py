"""A job's own collector, as its rank 0 or its launcher starts it."""

import argparse
import logging
import socket
from contextlib import suppress

from msgspec import json

from nvres.wire.address import Address
from nvres.wire.discovery import private_folder
from nvres.wire.errors import NvresError
from nvres.wire.failover import StoreSpec
from nvres.wire.processes import ignore_job_signals
from nvres_collector.server import serve_job


class _Log(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # Opening the file fails in a home that is read-only, full or gone.
            super().emit(record)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--descriptor", type=int, required=True, help="a listening socket")
parser.add_argument("--backup", type=int, help="a file that outlives this process")
parser.add_argument("--address", required=True, help="by which others reach it")
parser.add_argument("--job", required=True, help="the job's key")
parser.add_argument("--only", action="store_true", help="turn other jobs away")
parser.add_argument("--store", default="null", help="as JSON, if the collector can move")
parser.add_argument("--claim", type=int, default=1, help="which of the job's collectors this is")
given = parser.parse_args()
ignore_job_signals()

with suppress(OSError, NvresError):
    handler = _Log(private_folder() / "collector.log", delay=True)
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(process)d %(message)s")
try:
    listener = socket.socket(fileno=given.descriptor)
    address, store = Address.parse(given.address), json.decode(given.store, type=StoreSpec | None)
    serve_job(
        listener, address, given.job, given.backup, only=given.only, store=store, claim=given.claim
    )
except Exception:
    logging.exception("the collector failed")
    raise
