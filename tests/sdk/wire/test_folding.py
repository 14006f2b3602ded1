"""Stacks keep the user's frames, and what a trainer is doing."""

from nvres.wire.text import fold_stack


def test_a_trainers_phase_stays_among_its_folded_frames():
    calls = ("train", "_loop", "evaluate", "gather", "all_gather")
    frames = [f'  File "/v/site-packages/lib.py", line 1, in {name}' for name in calls]
    own = '  File "/train.py", line 9, in main'
    assert fold_stack("\n".join([own, *frames])).split("\n") == [
        own,
        "  [2 library frames, then lib.py:1 in evaluate]",
        "  [1 library frame, then lib.py:1 in all_gather]",
    ]
