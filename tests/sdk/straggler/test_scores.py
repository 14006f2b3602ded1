import math
import sys
from types import SimpleNamespace

import pytest
from pytest import approx

from nvres.straggler import CallableId, Report, Statistic, StragglerId
from nvres.straggler.callables import Replacements
from nvres.straggler.reporter import Schedule
from nvres.straggler.reporting import INDIVIDUAL, RELATIVE, BestMedians, score
from nvres.straggler.statistics import summarize
from nvres.wire.straggler import DetectorSummary
from nvres_collector.analysis.straggler_reports import StragglerReports


def summaries(**seconds):
    return {name: summarize(samples) for name, samples in seconds.items()}


def report_of(ranks, size, wanted=(RELATIVE, INDIVIDUAL)):
    rounds = StragglerReports()
    for rank, summary in ranks.items():
        rounds.add(rank, DetectorSummary(0, 0, summary), size + 1, 0)
    ((_, answer),) = rounds.tick((), 100)
    return Report(
        **score(answer.ranks, range(size), answer, wanted),
        local_section_summaries={},
        local_kernel_summaries={},
        generate_report_elapsed_time=0,
        gather_on_rank0=True,
        rank=0,
    )


def test_summaries_are_in_milliseconds():
    assert {str(key): value for key, value in summarize([0.001, 0.002, 0.006]).items()} == approx(
        {"MIN": 1, "MAX": 6, "MED": 2, "AVG": 3, "STD": math.sqrt(7), "NUM": 3}
    )
    assert math.isnan(summarize([1])[Statistic.STD])


def test_scores_are_ratios_of_medians_and_no_data_is_nan_for_that_rank_only():
    slowed = BestMedians()
    slowed.summarize("b", summaries(a=[2]), summaries(a=[3], b=[1]))
    report = report_of(
        {
            0: BestMedians().summarize(
                "a", summaries(a=[1, 1, 50], b=[3]), summaries(a=[1], b=[1])
            ),
            1: slowed.summarize("b", summaries(a=[4]), summaries(a=[3], b=[1])),
        },
        size=3,
    )
    nan = math.nan
    assert report.section_relative_perf_scores["a"] == approx({0: 1, 1: 0.25, 2: nan}, nan_ok=True)
    assert report.section_relative_perf_scores["b"] == approx({0: 1, 1: nan, 2: nan}, nan_ok=True)
    assert report.section_individual_perf_scores["a"] == approx({0: 1, 1: 0.5, 2: nan}, nan_ok=True)
    assert report.gpu_relative_perf_scores == approx({0: 1, 1: 0.5, 2: nan}, nan_ok=True)
    assert report.gpu_individual_perf_scores == approx({0: 1, 1: 1, 2: nan}, nan_ok=True)
    culprit = {StragglerId(rank=1, node="b")}
    assert report.identify_stragglers() == {
        "straggler_gpus_relative": culprit,
        "straggler_gpus_individual": set(),
        "straggler_sections_relative": {"a": culprit},
        "straggler_sections_individual": {"a": culprit},
    }
    assert not any(report.identify_stragglers(0.2, 0.2, 0.2, 0.2).values())


def test_only_the_scores_asked_for_are_given():
    report = report_of({0: BestMedians().summarize("a", summaries(a=[1]), {})}, 1, [INDIVIDUAL])
    assert report.section_individual_perf_scores == {"a": {0: 1}}
    assert report.section_relative_perf_scores == report.gpu_relative_perf_scores == {}


@pytest.mark.parametrize("pace", [0.002, 1, 25, 200])
def test_ranks_whose_clocks_differ_report_in_the_same_step_about_once_an_interval(pace):
    rounds, asked = StragglerReports(), []
    time = SimpleNamespace(now=0.0)

    def agree(call, proposal):
        asked.append(call)
        return rounds.add(0, DetectorSummary(call, 0, proposal=proposal), 2, 0)[0][1].meeting

    ranks = [Schedule(60, agree, lambda rate=rate: rate * time.now) for rate in (1, 1.3)]
    reported = []
    for call in range(1, int(250 / pace) + 12):
        time.now += 20 * pace if call == 2 else pace
        due, also_due = (rank.is_due(call) for rank in ranks)
        assert due == also_due
        reported += [time.now] * due
    gap = reported[-1] - reported[-2]
    assert 60 <= round(gap, 3) <= 60 + pace or gap == pace
    assert len(asked) / 2 <= len(reported) + 10


def test_callables_of_every_kind_are_wrapped_once_and_restored():
    class Model:
        def method(self):
            return self

        @staticmethod
        def static(x):
            return x

        @classmethod
        def make(cls):
            return cls

    def decorate(function):
        return lambda *args: ("timed", function(*args))

    model, other, replacements = Model(), Model(), Replacements()
    before = dict(vars(Model))
    targets = [CallableId(model, "method"), CallableId(Model, "static"), CallableId(Model, "make")]
    for target in targets * 2:
        replacements.wrap(target, decorate)
    assert [model.method(), other.method()] == [("timed", model), other]
    assert [model.static(1), model.make()] == [("timed", 1), ("timed", Model)]
    replacements.restore()
    assert (vars(model), dict(vars(Model))) == ({}, before)
    names = [str(target) for target in (*targets[:2], CallableId(math, "sin"))]
    assert names == ["Model.method", f"{__name__}.Model.static", "math.sin"]
    with pytest.raises(TypeError, match=r"math\.pi cannot be timed"):
        replacements.wrap(CallableId(math, "pi"), decorate)


def test_both_import_paths_lead_to_the_same_classes():
    import nvres.attribution.straggler.reporting
    from nvres.attribution.straggler.statistics import Statistic as Same

    assert nvres.attribution.straggler is sys.modules["nvres.straggler"]
    assert (nvres.attribution.straggler.reporting.Report, Same) == (Report, Statistic)
