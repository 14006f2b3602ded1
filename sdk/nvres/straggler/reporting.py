"""From the ranks' summaries to scores. A score of 0.5 is twice as slow, and NaN is no data."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nvres.straggler.statistics import Statistic, Summary
from nvres.wire.straggler import DetectorScores, RankSummary
from nvres.wire.views import Finding

__all__ = ["Report", "StragglerId"]

RELATIVE, INDIVIDUAL = "relative_perf_scores", "individual_perf_scores"
_NO_SUMMARY = RankSummary(node="")


@dataclass(frozen=True)
class StragglerId:
    rank: int
    node: str


@dataclass(frozen=True)
class Report:
    """Relative scores compare a rank with the fastest one, individual scores with its own best.

    Attributes:
        section_relative_perf_scores: By section and rank, the lowest median of any rank over this
            rank's median.
        section_individual_perf_scores: This rank's lowest median in any report over its median now.
        gpu_relative_perf_scores, gpu_individual_perf_scores: By rank, the same ratios on the
            sections' GPU time less known waits, weighted by the time spent.
        local_section_summaries, local_kernel_summaries: By section, each `Statistic` on the CPU's
            clock and on the GPU's. Times are in milliseconds.
        rank_to_node: Host names, empty for a rank that was not heard from.
        generate_report_elapsed_time: In milliseconds.
        findings: The collector's. Unlike the scores, they allow for peer groups, waits and noise.
    """

    gpu_relative_perf_scores: dict[int, float]
    section_relative_perf_scores: dict[str, dict[int, float]]
    gpu_individual_perf_scores: dict[int, float]
    section_individual_perf_scores: dict[str, dict[int, float]]
    rank_to_node: dict[int, str]
    local_section_summaries: dict[str, Summary]
    local_kernel_summaries: dict[str, Summary]
    generate_report_elapsed_time: float
    gather_on_rank0: bool
    rank: int
    findings: tuple[Finding, ...] = ()

    def identify_stragglers(
        self,
        gpu_rel_threshold: float = 0.75,
        section_rel_threshold: float = 0.75,
        gpu_indiv_threshold: float = 0.75,
        section_indiv_threshold: float = 0.75,
    ) -> dict[str, Any]:
        """The ranks whose scores are under the thresholds.

        "straggler_gpus_relative" and "straggler_gpus_individual" are sets of `StragglerId`.
        "straggler_sections_relative" and "straggler_sections_individual" map sections to such sets.
        """

        def under(scores: Mapping[int, float], threshold: float) -> set[StragglerId]:
            return {
                StragglerId(rank, self.rank_to_node[rank])
                for rank, score in scores.items()
                if score < threshold
            }

        def by_section(
            sections: Mapping[str, Mapping[int, float]], threshold: float
        ) -> dict[str, set[StragglerId]]:
            return {name: ids for name in sections if (ids := under(sections[name], threshold))}

        return {
            "straggler_gpus_relative": under(self.gpu_relative_perf_scores, gpu_rel_threshold),
            "straggler_gpus_individual": under(
                self.gpu_individual_perf_scores, gpu_indiv_threshold
            ),
            "straggler_sections_relative": by_section(
                self.section_relative_perf_scores, section_rel_threshold
            ),
            "straggler_sections_individual": by_section(
                self.section_individual_perf_scores, section_indiv_threshold
            ),
        }


class BestMedians:
    """This rank's lowest medians so far, which its individual scores are measured against."""

    def __init__(self) -> None:
        self._cpu: dict[str, float] = {}
        self._gpu: dict[str, float] = {}

    def summarize(
        self, node: str, cpu: Mapping[str, Summary], gpu: Mapping[str, Summary]
    ) -> RankSummary:
        medians, gpu_medians = _medians(cpu), _medians(gpu)
        totals = {name: gpu[name][Statistic.AVG] * gpu[name][Statistic.NUM] for name in gpu_medians}
        for best, latest in ((self._cpu, medians), (self._gpu, gpu_medians)):
            best.update({name: min(now, best.get(name, now)) for name, now in latest.items()})
        return RankSummary(
            node=node,
            medians=medians,
            individual=_ratios(self._cpu, medians),
            gpu_medians=gpu_medians,
            gpu_totals=totals,
            gpu_individual=_weighted(_ratios(self._gpu, gpu_medians), totals),
        )


def score(
    summaries: Mapping[int, RankSummary],
    covered: Collection[int],
    answer: DetectorScores,
    wanted: Collection[str],
) -> dict[str, Any]:
    """The report's score fields for the `covered` ranks. A rank that sent nothing gets NaN."""
    ranks = {rank: summaries.get(rank, _NO_SUMMARY) for rank in covered}
    names = list({name: None for summary in ranks.values() for name in summary.medians})
    fields: dict[str, Any] = {"rank_to_node": {rank: each.node for rank, each in ranks.items()}}
    by_kind = {
        RELATIVE: {
            rank: (
                _ratios(answer.best, each.medians),
                _weighted(_ratios(answer.gpu_best, each.gpu_medians), each.gpu_totals),
            )
            for rank, each in ranks.items()
        },
        INDIVIDUAL: {rank: (each.individual, each.gpu_individual) for rank, each in ranks.items()},
    }
    for kind, scores in by_kind.items():
        fields[f"section_{kind}"] = {
            name: {rank: sections.get(name, math.nan) for rank, (sections, _) in scores.items()}
            for name in names
            if kind in wanted
        }
        fields[f"gpu_{kind}"] = {
            rank: math.nan if gpu is None else gpu
            for rank, (_, gpu) in scores.items()
            if kind in wanted
        }
    return fields


def _medians(summaries: Mapping[str, Summary]) -> dict[str, float]:
    return {name: median for name in summaries if (median := summaries[name][Statistic.MED]) > 0}


def _ratios(best: Mapping[str, float], medians: Mapping[str, float]) -> dict[str, float]:
    return {name: best[name] / now for name, now in medians.items() if now > 0 and name in best}


def _weighted(scores: Mapping[str, float], weights: Mapping[str, float]) -> float | None:
    total = sum(weights.get(name, 0) for name in scores)
    return sum(scores[name] * weights.get(name, 0) for name in scores) / total if total else None
