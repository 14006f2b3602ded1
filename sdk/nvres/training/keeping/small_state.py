"""Copies of what a trainer changes between two updates, such as a learning rate."""

import copy
from collections.abc import Callable
from typing import Any


def note_optimizer(optimizer: Any) -> Callable[[], dict[str, Any]]:
    """Returns what gives its `state_dict`, with the settings of its groups as they are now."""
    groups = [
        copy.deepcopy({name: value for name, value in group.items() if name != "params"})
        for group in optimizer.param_groups
    ]

    def state_dict() -> dict[str, Any]:
        state: dict[str, Any] = optimizer.state_dict()
        pairs = zip(state["param_groups"], groups, strict=True)
        return state | {"param_groups": [now | then for now, then in pairs]}

    return state_dict
