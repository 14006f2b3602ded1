"""What each seed stands for."""

import random
from types import SimpleNamespace

STEPS = 14
IDIOMS = (
    *("dropout", "batch_norm", "queue", "hidden_buffer", "counter", "mixup", "own_generator"),
    *("teacher", "clamp_by_numpy", "average", "average_by_hand", "noise_after_update"),
    *("scaler", "schedule", "decay_by_hand", "evaluation", "samples_on_rank_0", "critic"),
    *("frozen_norm", "reset_momentum", "bucket_view", "break", "added_group"),
)
DATA = (
    *("shuffled", "distributed", "script_sets_epoch", "own_generator", "shared_shuffle"),
    *("stream", "shuffle_buffer", "counting_stream", "shuffled_in_place"),
)


def plan(seed):
    chance = random.Random(seed)
    pick = chance.choice
    workers = pick((0, 0, 0, 0, 1, 2))
    return SimpleNamespace(
        seed=seed,
        loop=pick(("steps", "batches", "batches", "epochs", "epochs", "phases")),
        idioms=chance.sample(IDIOMS, chance.randint(1, 6)),
        optimizer=pick(("adam", "adam", "momentum", "momentum", "by_hand")),
        zeroing=pick(("after", "after", "before", "after_by_data", "before_in_place", "never")),
        passes=pick((1, 1, 1, 3)),
        no_sync=pick((False, True)),
        is_seeded_alike=pick((False, True)),
        is_made_outside=pick((False, False, True)),
        data=pick(DATA),
        workers=workers,
        persistent=bool(workers) and pick((False, True, True)),
        # With None the model counts as large.
        undo=pick((True, None, None, False)),
        every=pick((3, 4, 5)),
        faults=[
            (pick(("raise", "raise", "kill", "kill", "operator")), chance.random(), chance.random())
            for _ in range(pick((0, *[1] * 7, 2, 2)))
        ],
        seeds_inside=pick((False, True)),
    )
