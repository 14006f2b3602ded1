"""Performance scores inside the job, under the names that nvidia-resiliency-ext uses."""

from nvres.straggler.callables import CallableId
from nvres.straggler.detector import Detector
from nvres.straggler.reporting import Report, StragglerId
from nvres.straggler.statistics import Statistic

__all__ = ["CallableId", "Detector", "Report", "Statistic", "StragglerId"]
