"""`nvres demo`: a collector and a job of its own, shown on the dashboard or in plain text."""

import os
import signal
import threading
from contextlib import suppress

from nvres_tui.demo.headless import TOUR_SECONDS, run_headless
from nvres_tui.demo.processes import Demo, real_job, simulated_job
from nvres_tui.output import print_note

__all__ = ["run_demo"]


def run_demo(
    headless: bool,
    seconds: float | None,
    simulate: int | None,
    device: str = "auto",
    backend: str | None = None,
) -> int:
    """`seconds` count from the first step. Raises `NvresError` if the demo did not work."""
    scenario = (
        real_job(device=device, backend=backend) if simulate is None else simulated_job(simulate)
    )
    print_note(f"starting {scenario.description}")
    with Demo(scenario) as demo:
        if hardware := demo.hardware:
            print_note(hardware)
        if headless:
            run_headless(demo, seconds or TOUR_SECONDS)
        else:
            _show(demo, seconds)
            print_note("stopping the demo's job")
    print_note(f"the demo has ended; for a summary, run `nvres report {demo.run}`")
    return 0


def _show(demo: Demo, seconds: float | None) -> None:
    from nvres_tui.dashboard import show_live

    # The dashboard closes on SIGTERM. This handler is for the moments before and after it.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    timer = threading.Timer(
        min(seconds or 0, threading.TIMEOUT_MAX), os.kill, [os.getpid(), signal.SIGTERM]
    )
    if seconds:
        timer.start()
    try:
        with suppress(KeyboardInterrupt):
            show_live(str(demo.address))
    finally:
        timer.cancel()
        signal.signal(signal.SIGTERM, before)
