"""`Detector`: class methods over this process's one reporter."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, ClassVar, ParamSpec, TypeVar

from nvres.rank import identity
from nvres.rank.runtime import get_runtime
from nvres.rank.timing.sections import untimed
from nvres.signatures import signature_of
from nvres.straggler.callables import CallableId, Replacements
from nvres.straggler.reporter import Counts, Reporter
from nvres.straggler.reporting import INDIVIDUAL, RELATIVE, Report
from nvres.straggler.samples import NOT_INITIALIZED, Run, Samples
from nvres.torch_private.dynamo import never_compiled, traced_as
from nvres.wire import limits
from nvres.wire.text import clip

_P = ParamSpec("_P")
_R = TypeVar("_R")


class DetectionSection(Run):
    """A context manager, and a decorator."""

    __slots__ = ()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        return _timed(function, self.name, self.on_gpu, None)


class Detector:
    """Scores ranks by their sections' times, with no collective and no need of a GPU."""

    initialized: ClassVar[bool] = False
    _reporter: ClassVar[Reporter | None] = None
    _counts: ClassVar[Counts] = Counts()
    _replacements: ClassVar[Replacements] = Replacements()

    @classmethod
    def initialize(
        cls,
        scores_to_compute: str | Iterable[str] = "all",
        gather_on_rank0: bool = True,
        profiling_interval: int = 1,
        report_time_interval: float = 60,
        node_name: str | None = None,
    ) -> None:
        """Before or after `init_process_group`. A further call starts afresh."""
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
        if cls._reporter:
            cls._reporter.exchange.close()
        cls._reporter = Reporter(
            Samples(get_runtime().recorder, profiling_interval),
            cls._counts,
            wanted={RELATIVE, INDIVIDUAL} if "all" in wanted else wanted,
            gather=bool(gather_on_rank0),
            interval=min(float(report_time_interval), 1e9),
            node=clip(str(node_name), limits.NAME_CHARS) if node_name else identity.host_name(),
        )
        Run.samples, cls.initialized = cls._reporter.samples, True

    @classmethod
    def shutdown(cls) -> None:
        """Also restores wrapped callables. The rank stays connected to its collector."""
        cls.restore_original_callables()
        Run.samples, cls.initialized = None, False
        reporter, cls._reporter = cls._reporter, None
        if reporter:
            reporter.exchange.close()

    @staticmethod
    @traced_as(untimed)
    @never_compiled(nor_callees=True)
    def detection_section(name: str | None = None, profile_cuda: bool = True) -> DetectionSection:
        """The default name is the caller's file and line. A run that raises leaves no sample."""
        if name is None:
            caller = sys._getframe(1)
            name = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        return DetectionSection(name, profile_cuda)

    @classmethod
    def wrap_callables(cls, callable_ids: Iterable[CallableId], profile_cuda: bool = True) -> None:
        """Time each call as a section named after the object and the attribute."""
        _reporter()
        for target in callable_ids:
            decorate = functools.partial(
                _timed, name=str(target), on_gpu=profile_cuda, accepts=target.arg_filter_fn
            )
            cls._replacements.wrap(target, decorate)

    @classmethod
    def restore_original_callables(cls) -> None:
        cls._replacements.restore()

    @classmethod
    def generate_report(cls) -> Report | None:
        """Call it on all ranks. It covers the samples since the last report."""
        return _reporter().report_now()

    @classmethod
    def generate_report_if_interval_elapsed(cls) -> Report | None:
        """Call it on all ranks in each step. They report in the same one."""
        return _reporter().report_if_due()

    @classmethod
    def is_interval_elapsed(cls) -> bool:
        """Whether the last `generate_report_if_interval_elapsed` reported, on any rank."""
        return _reporter().interval_elapsed


def _reporter() -> Reporter:
    if Detector._reporter is None:
        raise RuntimeError(NOT_INITIALIZED)
    return Detector._reporter


def _timed(
    function: Callable[_P, _R],
    name: str,
    on_gpu: bool,
    accepts: Callable[[inspect.BoundArguments], bool] | None,
) -> Callable[_P, _R]:
    @traced_as(untimed)
    @never_compiled(nor_callees=True)
    def timer(args: Any, kwargs: Any) -> Any:
        if accepts and not accepts(signature_of(function).bind(*args, **kwargs)):
            return nullcontext()
        return Run(name, on_gpu)

    @functools.wraps(function)
    @never_compiled(nor_callees=False)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with timer(args, kwargs):
            return function(*args, **kwargs)

    return timed
