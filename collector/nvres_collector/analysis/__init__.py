"""Who is slow, why, and what it costs: plain numbers in, scores and findings out.

Batches pass from `inbox` through `alignment` and `comparison` to the `judge`, whose tests are
`suspects` and `culprits` for ranks, and `balance` and `slowdown` for the job. Its verdict is put
into words by `rank_findings`, `job_findings` and `ratings`.
"""

from nvres_collector.analysis.inbox import UNMEASURED
from nvres_collector.analysis.recording import Batch, score_recording
from nvres_collector.analysis.results import RankScore, Scores, SectionTime
from nvres_collector.analysis.scorer import Scorer

__all__ = ["UNMEASURED", "Batch", "RankScore", "Scorer", "Scores", "SectionTime", "score_recording"]
