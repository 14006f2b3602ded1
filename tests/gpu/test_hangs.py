"""The rank that holds the job up is named, however far anyone's CPU has run ahead."""

import pytest

from tests.gpu.scenarios import IMPATIENT, causes, processes, script

HANGS = {
    "its device, while a peer's CPU has queued less": """
        if at(1, 5, "forward"):
            hang()
        if at(0, 5, "end") or at(1, 7, "end") or at(2, 6, "end"):
            gpu.synchronize()
    """,
    "its device, after the last collective": """
        if at(1, 11, "end"):
            hang()
    """,
    "its CPU": """
        if at(1, 5):
            idle()
        if at(0, 5, "end"):
            gpu.synchronize()
    """,
}


@pytest.mark.parametrize("settings", [{}, {"resume": {}, "fused": True}], ids=["plain", "Resume"])
@pytest.mark.parametrize("hang", HANGS)
def test_the_rank_that_hangs_is_named_and_those_who_wait_keep_their_processes(
    nvres_run, hang, settings
):
    wrapper = IMPATIENT | {"hard_timeout": 10}
    source = script(HANGS[hang], wrapper=wrapper, **settings)
    run = nvres_run(source, "--nproc-per-node=3", "--max-restarts=1")
    assert run.wait(100) == 0
    assert causes(run) == [("hang", [1])]
    assert processes(run) == [1, 1 if hang == "its CPU" else 2, 1]


def test_a_rank_that_waits_with_the_gil_held_is_replaced_soon_and_not_blamed(nvres_run):
    fault = """
        if at(1, 5, "forward"):
            hang()
        if at(0, 5):
            gpu.synchronize()  # Unlike a card, the stand-in stops while the GIL is held.
        if at(0, 5, "end"):
            ctypes.PyDLL(None).sleep(3600)  # As a launcher does that finds the queue full.
    """
    wrapper = IMPATIENT | {"soft_timeout": 5, "hard_timeout": 600}
    run = nvres_run(script(fault, wrapper=wrapper), "--nproc-per-node=3", "--max-restarts=1")
    assert run.wait(100) == 0
    assert causes(run) == [("hang", [1])]
    assert processes(run) == [2, 2, 1]
