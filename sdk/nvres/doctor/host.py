"""Checks what nvres needs of the host: its folder, key, descriptors and network ports."""

import os
import resource
import shlex
import tempfile
from collections.abc import Iterator

from nvres.doctor.result import Result
from nvres.health import hardware, infiniband
from nvres.health.nic_record import is_allowed
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.home import home, private_folder
from nvres.wire.keys import Keys, load_keys

_ENOUGH_DESCRIPTORS = 4096


def check_home() -> Result:
    try:
        with tempfile.TemporaryFile(dir=private_folder(), buffering=0) as probe:
            probe.write(bytes(4096))
    except NvresError as error:
        return Result.of_error("fail", "home", error)
    except OSError as error:
        text = f"cannot write to {home()} ({error.strerror}), so jobs leave no journal"
        return Result("fail", "home", text, "set NVRES_HOME to a writable folder")
    return Result("ok", "home", str(home()))


def check_key() -> tuple[Result, Keys | None]:
    try:
        keys = load_keys()
    except NvresError as error:
        return Result.of_error("fail", "key", error), None
    path = None if os.environ.get("NVRES_KEY") else home() / "secret"
    if path and path.stat().st_mode & 0o077:
        text = f"{path} is open to other users, who could restart your jobs"
        return Result("fail", "key", text, f"chmod 600 {shlex.quote(str(path))}"), keys
    if keys.control is None:
        text = "view-only: it can watch jobs, but neither run nor restart them"
        return Result("warn", "key", text, "for those, use what `nvres key` prints"), keys
    return Result("ok", "key", str(path or "from NVRES_KEY")), keys


def check_descriptors() -> Result:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"{soft:,} a process" + (f", which can be raised to {hard:,}" if hard > soft else "")
    if hard >= _ENOUGH_DESCRIPTORS:
        return Result("ok", "descriptors", text)
    fix = "raise the hard limit (`ulimit -Hn`) in limits.conf, Slurm or the container's settings"
    return Result("warn", "descriptors", f"{text}; a collector needs one for each rank", fix)


def check_infiniband() -> Iterator[Result]:
    topic = "InfiniBand"
    try:
        found = BackgroundCall(infiniband.ports, "its driver").result(hardware.DEADLINE_SECONDS)
    except TimeoutError as error:
        yield Result("unknown", topic, str(error), "see `ibstat` and `dmesg`")
        return
    ports = [port for port in found if is_allowed(port, os.environ)]
    if not ports:
        yield Result("skip", topic, "NCCL is set to use no port" if found else "no adapter")
    if up := [port.name for port in ports if port.active]:
        yield Result("ok", topic, f"up: {', '.join(up)}")
    if down := [port.name for port in ports if port.active is False]:
        fix = "check the cable and the subnet manager, or leave unused ports out of NCCL_IB_HCA"
        yield Result("warn", topic, f"down: {', '.join(down)}", fix)
    if unread := [port.name for port in ports if port.active is None]:
        yield Result("unknown", topic, f"cannot be read: {', '.join(unread)}", "see `ibstat`")
