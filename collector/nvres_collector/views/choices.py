"""The restarts that the dashboard offers, as the orders that they stand for."""

from msgspec.structs import replace

from nvres.wire.operator import Choice, RestartRequest
from nvres.wire.views import RankView


def orders_for(plain: RestartRequest, rank: RankView | None) -> dict[Choice, RestartRequest]:
    """`plain` is a restart now with all ranks. Leaving one out needs a rank that has a part."""
    orders: dict[Choice, RestartRequest] = {
        "now": plain,
        "checkpoint": replace(plain, when="checkpoint"),
    }
    if rank and rank.rank is not None:
        orders["without_rank"] = replace(plain, exclude_ranks=(rank.rank,))
    if rank:
        orders["without_host"] = replace(plain, exclude_hosts=(rank.host,))
    return orders
