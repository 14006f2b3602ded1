"""A rank's side of the restart protocol: from its standing and its order, what to do next."""

from enum import Enum, auto

from msgspec.structs import replace

from nvres.wire.restarts import Order, Placement, Policy, RankStatus, StoreAddress


class Move(Enum):
    WAIT = auto()
    GET_READY = auto()
    """Say so again, for the order's later generation."""
    ASSIGN = auto()
    RUN = auto()
    ABORT = auto()
    FINISH = auto()
    LEAVE = auto()
    STOP = auto()


def next_move(standing: RankStatus, order: Order | None) -> Move:
    if order is None:
        return Move.WAIT
    if order.action in ("leave", "stop"):
        return Move.LEAVE if order.action == "leave" else Move.STOP
    if has_finished(standing, order):
        return Move.FINISH
    if order.action == "carry_on" or order.generation < standing.generation:
        return Move.WAIT
    if order.generation > standing.generation:
        return Move.GET_READY if standing.stage == "ready" else Move.ABORT
    if standing.stage != "ready":
        return Move.WAIT
    if order.action == "assign" and order.roster and order.roster.number != standing.roster:
        return Move.ASSIGN
    # A collector that has lost its journal knows no store.
    return Move.RUN if order.action == "run" and order.store else Move.WAIT


def has_finished(standing: RankStatus, order: Order) -> bool:
    return order.finished is not None and order.finished >= standing.generation


def may_cut(generation: int, order: Order | None) -> bool:
    """Whether every rank has closed its gate on that generation."""
    return order is not None and order.cut is not None and order.cut >= generation


def peer_died(order: Order | None) -> bool:
    return order is not None and (order.peer_died or order.action == "stop")


def peer_is_out(order: Order | None) -> bool:
    """Some rank will join no further collective."""
    return peer_died(order) or (order is not None and order.peer_waits)


def entered(before: RankStatus, generation: int, policy: Policy) -> RankStatus:
    """At the start of a call. A call after one that finished takes the next generation."""
    if before.policy is not None:
        generation = before.generation + 1
    return RankStatus("ready", generation, call_began=generation, policy=policy)


def ready(standing: RankStatus, order: Order | None, *, keeps_placement: bool) -> RankStatus:
    """After an abort. An unchanged roster needs no new assignment, if the policy is ours."""
    generation = max(standing.generation + 1, order.generation if order else 0)
    roster = standing.roster if keeps_placement else None
    return replace(standing, stage="ready", generation=generation, roster=roster, store=None)


def placed(standing: RankStatus, order: Order, placement: Placement) -> RankStatus:
    assert order.roster is not None
    return replace(standing, roster=order.roster.number, placement=placement, store=None)


def must_offer_store(standing: RankStatus) -> bool:
    placement = standing.placement
    return standing.roster is not None and placement is not None and placement.active_rank == 0


def offering(standing: RankStatus, store: StoreAddress) -> RankStatus:
    return replace(standing, store=store)


def running(standing: RankStatus, order: Order) -> RankStatus:
    return replace(standing, stage="running", call_began=order.call_began)


def returned(standing: RankStatus) -> RankStatus:
    return replace(standing, stage="returned")


def outside(standing: RankStatus, order: Order | None) -> RankStatus:
    finished = order.finished if order and order.finished is not None else 0
    return replace(standing, stage="outside", generation=max(standing.generation, finished))


def left(standing: RankStatus) -> RankStatus:
    return replace(standing, stage="left")
