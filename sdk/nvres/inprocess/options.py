"""A Wrapper's options, checked and in two groups: hooks to call, and a policy to declare."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from nvres.inprocess.arguments import Duration, count, seconds
from nvres.inprocess.compose import Hook, leaves
from nvres.inprocess.initialize import RetryController
from nvres.inprocess.rank_assignment import limits_of
from nvres.wire.address import Address
from nvres.wire.restarts import Policy, Timeouts

_LONGEST_SECONDS = 1e9
_PULSES_PER_SOFT_TIMEOUT = 4


@dataclass(frozen=True)
class Hooks:
    initialize: Hook | None
    abort: Hook
    finalize: Hook | None
    health_check: Hook | None
    rank_assignment: Hook | None
    completion: Hook | None
    terminate: Hook | None

    def __post_init__(self) -> None:
        for field in fields(self):
            hook = getattr(self, field.name)
            if isinstance(hook, type):
                raise TypeError(f"{field.name} takes an instance: write {hook.__name__}()")
            if hook is not None and not callable(hook):
                raise TypeError(f"{field.name} must be a hook or None, not {hook!r}")


def timeouts_of(**given: Duration) -> Timeouts:
    last_call = given.pop("last_call_wait")
    s = {name: min(seconds(name, value), _LONGEST_SECONDS) for name, value in given.items()}
    if s["soft_timeout"] >= s["hard_timeout"]:
        raise ValueError("soft_timeout must be shorter than hard_timeout; set both")
    if s["heartbeat_interval"] >= s["heartbeat_timeout"]:
        raise ValueError("heartbeat_interval must be shorter than heartbeat_timeout; set both")
    return Timeouts(
        soft=s["soft_timeout"],
        hard=s["hard_timeout"],
        grace=s["termination_grace_time"],
        heartbeat_interval=min(
            s["heartbeat_interval"], s["soft_timeout"] / _PULSES_PER_SOFT_TIMEOUT
        ),
        heartbeat=s["heartbeat_timeout"],
        barrier=s["barrier_timeout"],
        completion=s["completion_timeout"],
        last_call=0.0 if last_call in (0, timedelta(0)) else seconds("last_call_wait", last_call),
    )


def policy_of(hooks: Hooks, timeouts: Timeouts, max_repeated_faults: int) -> Policy:
    retries = [part for part in leaves(hooks.initialize) if isinstance(part, RetryController)]
    iterations = [r.max_iterations for r in retries if r.max_iterations is not None]
    limits = limits_of(hooks.rank_assignment)
    return Policy(
        timeouts=timeouts,
        max_repeated_faults=min(count("max_repeated_faults", max_repeated_faults), 2**53),
        max_iterations=min([*iterations, 2**53]) if iterations else None,
        min_world_size=max((r.min_world_size for r in retries), default=1),
        min_active_world_size=max((r.min_active_world_size for r in retries), default=1),
        divisible_by=limits.divisible_by,
        may_shrink=hooks.rank_assignment is not None,
        group_sizes=limits.group_sizes,
    )


def collector_of(store_kwargs: Mapping[str, Any] | None) -> Address | None:
    if not store_kwargs or store_kwargs.get("port") is None:
        return None
    host = store_kwargs.get("host_name") or os.environ.get("MASTER_ADDR") or "localhost"
    text = f"[{host}]" if ":" in host else host
    return Address.parse(f"{text}:{store_kwargs['port']}", "the address in store_kwargs")
