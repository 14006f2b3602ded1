"""torchelastic's agent, cut down to one rendezvous and a loop of our own."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch.distributed.elastic import events, metrics
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.tail_log import TailLog
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.utils.store import barrier
from torch.distributed.launcher.api import LaunchConfig

from nvres.torch_private.fallback import Feature, expect, expect_attributes
from nvres.wire.nodes import Outcome

LATE_NODES = Feature("taking in late nodes", instead="Spare nodes cannot join")
FILE_TIMER = Feature("torchelastic's file timer", instead="Workers' timers are not enforced")


def check() -> None:
    """Raises unless the launcher can use torchelastic. Once nodes have met, it is too late."""
    expect(LocalElasticAgent.__init__, "self", "spec", "logs_specs")
    expect(LocalElasticAgent._invoke_run, "self", "role")
    signature(LocalElasticAgent._rendezvous).bind("self", "group")
    signature(TailLog).bind("name", "files", "destination", "prefixes")
    signature(barrier).bind("store", "size", "prefix")


@dataclass(frozen=True)
class Round:
    rank: int
    size: int
    store: Any
    """The nodes of this round share it."""


class ElasticAgent(LocalElasticAgent):
    def __init__(self, config: LaunchConfig, entrypoint: str) -> None:
        """Connects to the rendezvous back end, which may take long."""
        parameters = RendezvousParameters(
            backend=config.rdzv_backend,
            endpoint=config.rdzv_endpoint,
            run_id=config.run_id,
            min_nodes=config.min_nodes,
            max_nodes=config.max_nodes,
            local_addr=config.local_addr,
            **config.rdzv_configs,
        )
        self.handler = get_rendezvous_handler(parameters)
        spec = WorkerSpec(
            role=config.role,
            local_world_size=config.nproc_per_node,
            entrypoint=entrypoint,
            rdzv_handler=self.handler,
            max_restarts=config.max_restarts,
            monitor_interval=config.monitor_interval,
            local_addr=config.local_addr,
            event_log_handler=config.event_log_handler,
        )
        assert config.logs_specs is not None
        super().__init__(spec, logs_specs=config.logs_specs)
        metrics.initialize_metrics(metrics.MetricsConfig(config.metrics_cfg))

    @property
    def lasting_store(self) -> Any:
        """The store that all rounds share, and that a late node can read. None if there is none."""
        with LATE_NODES.guard():
            if self.handler.get_backend() == "c10d":
                expect_attributes(self.handler, "_store")
        return getattr(self.handler, "_store", None)

    def join_round(self) -> Round:
        group = self.get_worker_group()
        self._rendezvous(group)
        assert group.group_rank is not None and group.group_world_size is not None
        return Round(group.group_rank, group.group_world_size, group.store)

    def start_watchdog(self) -> dict[str, str]:
        """Starts one if TORCHELASTIC_ENABLE_FILE_TIMER is set. Returns the workers' variables."""
        environment = {"TORCHELASTIC_RUN_ID": self.handler.get_run_id()}
        with FILE_TIMER.guard():
            self._setup_local_watchdog({0: environment})
        return environment

    def run_around(self, supervise: Callable[[], Outcome]) -> Outcome:
        """Runs `supervise` in place of torchelastic's loop, with its events and metrics."""
        self._supervise = supervise
        self.run()
        events.record(self.get_event_succeeded(), self.get_worker_group().spec.event_log_handler)
        return self._outcome

    def _invoke_run(self, role: str = "default") -> RunResult:
        self._outcome = self._supervise()
        if not self._outcome.ok:
            return RunResult(WorkerState.FAILED)
        ranks = (worker.global_rank for worker in self.get_worker_group().workers)
        return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
