"""`Detector`: NVRx's class methods, as a thin shell over this process's one `Reporter`."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, ParamSpec, TypeVar

from nvres.rank import identity
from nvres.rank.runtime import get_runtime
from nvres.rank.timing.sections import untimed
from nvres.straggler.callables import CallableId, Replacements, timed
from nvres.straggler.reporter import NOT_INITIALIZED, Reporter, ReportOptions, Timer
from nvres.straggler.reporting import INDIVIDUAL, RELATIVE, Report
from nvres.torch_private.dynamo import never_compiled, traced_as
from nvres.wire import limits
from nvres.wire.text import clip

_P = ParamSpec("_P")
_R = TypeVar("_R")
_reporter = Reporter(get_runtime())
_replacements = Replacements()


class DetectionSection(Timer):
    """A context manager, and a decorator."""

    __slots__ = ()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        return timed(function, partial(Detector.detection_section, self.name, self.on_gpu))

    def __reduce__(self) -> tuple[Any, ...]:
        return Detector.detection_section, (self.name, self.on_gpu)


class Detector:
    """Scores ranks by their sections' times, with no collective and no need of a GPU."""

    initialized: ClassVar[bool] = False

    @classmethod
    def initialize(
        cls,
        scores_to_compute: str | Iterable[str] = "all",
        gather_on_rank0: bool = True,
        profiling_interval: int = 1,
        report_time_interval: float = 60,
        node_name: str | None = None,
    ) -> None:
        """Call it before or after `init_process_group`. A further call starts afresh.

        `scores_to_compute` may list "relative_perf_scores" and "individual_perf_scores". With
        `gather_on_rank0`, rank 0's report has all ranks and the others get None; without, each gets
        its own. Only every `profiling_interval`-th run of a section is timed.
        """
        wanted = {scores_to_compute} if isinstance(scores_to_compute, str) else {*scores_to_compute}
        if not wanted <= {"all", RELATIVE, INDIVIDUAL}:
            raise ValueError(
                f'scores_to_compute is "all" or a list of "{RELATIVE}" and "{INDIVIDUAL}", '
                f"not {scores_to_compute!r}"
            )
        if not isinstance(profiling_interval, int) or profiling_interval < 1:
            raise ValueError(f"profiling_interval is 1 or more, not {profiling_interval!r}")
        if not report_time_interval >= 0:
            raise ValueError(f"report_time_interval is 0 or more, not {report_time_interval!r}")
        get_runtime().start_monitoring()
        options = ReportOptions(
            scores={RELATIVE, INDIVIDUAL} if "all" in wanted else wanted,
            gather=bool(gather_on_rank0),
            interval=min(float(report_time_interval), 1e9),
            node=clip(str(node_name), limits.NAME_CHARS) if node_name else identity.host_name(),
            profiling_interval=profiling_interval,
        )
        _reporter.start(options)
        cls.initialized = True

    @classmethod
    def shutdown(cls) -> None:
        """Also restores wrapped callables. The rank stays connected to its collector."""
        cls.restore_original_callables()
        cls.initialized = False
        _reporter.stop()

    @staticmethod
    @traced_as(untimed)
    @never_compiled(nor_callees=True)
    def detection_section(name: str | None = None, profile_cuda: bool = True) -> DetectionSection:
        """The default name is the caller's file and line. A run that raises leaves no sample.

        `profile_cuda=False` keeps the section out of the GPU scores.
        """
        if name is None:
            caller = sys._getframe(1)
            name = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        return DetectionSection(_reporter.samples, name, profile_cuda)

    @classmethod
    def wrap_callables(cls, callable_ids: Iterable[CallableId], profile_cuda: bool = True) -> None:
        """Time each call as a section named after the object and the attribute."""
        _started_reporter()
        for target in callable_ids:
            new_timer = partial(Detector.detection_section, str(target), profile_cuda)
            decorate = partial(timed, new_timer=new_timer, accepts=target.arg_filter_fn)
            _replacements.wrap(target, decorate)

    @classmethod
    def restore_original_callables(cls) -> None:
        _replacements.restore()

    @classmethod
    def generate_report(cls) -> Report | None:
        """Call it on all ranks. It covers the samples since the last report.

        With no collector, rank 0 still gets a report, in which the other ranks score NaN.
        """
        return _started_reporter().report_now()

    @classmethod
    def generate_report_if_interval_elapsed(cls) -> Report | None:
        """Call it on all ranks in each step. They report in the same one."""
        return _started_reporter().report_if_due()

    @classmethod
    def is_interval_elapsed(cls) -> bool:
        """Whether the last `generate_report_if_interval_elapsed` reported, on any rank."""
        return _started_reporter().interval_elapsed


def _started_reporter() -> Reporter:
    if not _reporter.samples.is_started:
        raise RuntimeError(NOT_INITIALIZED)
    return _reporter
