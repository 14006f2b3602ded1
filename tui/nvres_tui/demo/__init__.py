"""`nvres demo`: a collector and a job of its own, shown on the dashboard or in plain text."""

import os
import signal
import threading
from contextlib import suppress

from nvres_tui.demo.headless import TOUR_SECONDS, narrate
from nvres_tui.demo.stage import Stage, real_job, simulated_job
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
    play = real_job(device=device, backend=backend) if simulate is None else simulated_job(simulate)
    print_note(f"starting {play.description}")
    with Stage(play) as stage:
        if hardware := stage.hardware:
            print_note(hardware)
        if headless:
            narrate(stage, seconds or TOUR_SECONDS)
        else:
            _show(stage, seconds)
            print_note("stopping the demo's job")
    print_note(f"the demo has ended; for a summary, run `nvres report {stage.run}`")
    return 0


def _show(stage: Stage, seconds: float | None) -> None:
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
            show_live(str(stage.address))
    finally:
        timer.cancel()
        signal.signal(signal.SIGTERM, before)
