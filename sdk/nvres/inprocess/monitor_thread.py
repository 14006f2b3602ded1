"""The interrupt, under the name that scripts import it by."""

from nvres.rank.errors import RankShouldRestart

__all__ = ["RankShouldRestart"]
