"""Findings of hangs, set out by hand, for the commands and screens that show them."""

from nvres.wire.locations import Location
from nvres.wire.views import CollectiveView, Finding

BARRIER = Location("/home/train.py", 31, "main")
BACKWARD = Location("/home/train.py", 42, "train")
MISMATCH = Finding(
    id="hang-1",
    kind="hang",
    reason="mismatch",
    ranks=(2,),
    cost=1.0,
    location=BARRIER,
    collectives=(
        CollectiveView(ranks=(2,), name="barrier", location=BARRIER),
        CollectiveView(ranks=(0, 1, 3), name="all_reduce", sizes=((68,),), location=BACKWARD),
    ),
    summary="hang at step 20: rank 2 is in barrier at train.py:31 (main), while ranks 0-1, 3 "
    "are in DDP's all_reduce of 68 floats",
    evidence=("rank 2's loader ran out after 20 batches",),
    advice="Give every rank as many batches, or use `model.join()`.",
    restart_helps=False,
)
IN_FLIGHT = Finding(
    id="hang-1",
    kind="hang",
    reason="in_flight",
    cost=1.0,
    collectives=(
        CollectiveView(
            ranks=(0, 1, 2, 3), name="all_reduce", sizes=((68,),), location=BACKWARD, group="dp"
        ),
    ),
    summary="hang at step 20: all ranks entered all_reduce, and it does not end",
    advice="Check the network and the devices.",
    restart_helps=True,
)
