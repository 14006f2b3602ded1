"""Puts the diagnosis of a hang into words, with the advice that fits its reason."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from nvres.wire.hangs import Operation
from nvres.wire.locations import Location
from nvres.wire.text import counted, name_ranks
from nvres.wire.views import CollectiveView, Finding
from nvres_collector.diagnosis.matching import Wait
from nvres_collector.diagnosis.ranks import Diagnosis, RankState, Reason

_NO_RESTART = "A restart won't help."
_SAME_SHAPE = (
    "Give it the same shape and type on every rank, as by padding, and check that all ranks have "
    "come to it the same way."
)
_SAME_ORDER = (
    "Every rank must make the same collectives in the same order: look for a branch, a break or a "
    "continue that only some ranks take, or for a loader that has fewer batches on some."
)
_MOST_COLLECTIVES = 32
_UNITS = {"Float": "float", "Double": "double", "Half": "half float", "Byte": "byte"}


class _Words(NamedTuple):
    summary: str
    advice: str
    restart_helps: bool | None
    location: Location | None = None


def describe(diagnosis: Diagnosis) -> Finding:
    case = _Case(diagnosis)
    words = _WORDS[diagnosis.reason](case)
    first = diagnosis.example
    lines = []
    if len(case.waits) > _MOST_COLLECTIVES:
        lines.append(f"ranks wait in {counted(len(case.waits), 'operation')} in all")
    if diagnosis.reason == "in_flight" and not diagnosis.culprits:
        lines.append("no rank is known to be short of the collective, so none is singled out")
    if first and first.standstill and first.standstill.problem:
        lines.append(first.standstill.problem)
    if first and first.stack:
        lines.append(first.stack)
    return Finding(
        kind="hang",
        reason=diagnosis.reason,
        ranks=tuple(case.culprits),
        section=first.section if first else None,
        cost=1.0,
        location=words.location,
        collectives=tuple(map(_view, case.waits[:_MOST_COLLECTIVES])),
        summary=words.summary,
        advice=f"{words.advice} {_NO_RESTART}" if words.restart_helps is False else words.advice,
        evidence=tuple(lines),
        restart_helps=words.restart_helps,
    )


class _Case:
    """The parts that the sentences of all reasons are made of."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.states, matching = diagnosis.states, diagnosis.matching
        self.overtaken, self.is_mismatch = matching.overtaken, bool(matching.mismatch)
        self.first = diagnosis.example or next(iter(self.states.values()), RankState(0))
        self.culprits = sorted(state.rank for state in diagnosis.culprits)
        guilty = set(self.culprits)
        self.circle = diagnosis.circle
        in_circle = set(map(id, self.circle))
        self.waits = sorted(
            map(self._located, matching.mismatch or matching.waits),
            key=lambda wait: (
                bool(in_circle) and id(wait) not in in_circle,
                guilty.isdisjoint((*wait.missing, *wait.unknown)),
                -len(wait.ranks),
            ),
        )
        is_gloo = self.waits and not self.waits[0].operation.on_gpu
        self.aborted = [s for s in self.states.values() if s.end == "aborted" and is_gloo]
        self.own = next((wait for wait in self.waits if self.first.rank in wait.ranks), None)
        self.theirs = next((wait for wait in self.waits if guilty.isdisjoint(wait.ranks)), None)
        self.waiting = [s for s in self.states.values() if s.waits and s.rank not in guilty]

    def _located(self, wait: Wait) -> Wait:
        """A send or a receive that nvres has counted is at the line that its rank stands on."""
        operation, state = wait.operation, self.states[wait.ranks[0]]
        if operation.location is None and state.activity == "waiting":
            wait.operation = replace(operation, location=state.location)
        return wait

    def who(self, one: str, many: str | None = None) -> str:
        """As in "rank 2 is". `many` is the verb's plural, if it has one."""
        if not self.culprits:
            return f"every rank {one}"
        return f"{name_ranks(self.culprits)} {one if len(self.culprits) == 1 else many or one}"

    @property
    def others(self) -> str:
        """As in ", while ranks 0, 1 are in barrier"."""
        ranks = self.theirs.ranks if self.theirs else [state.rank for state in self.waiting]
        if not ranks:
            return ""
        if self.theirs:
            what = _name(self.theirs.operation)
        else:
            standstill = self.waiting[0].standstill
            what = standstill.call if standstill and standstill.call else "a collective"
        if any(self.states[rank].end for rank in ranks):
            return f"; {name_ranks(ranks)} only failed waiting in {what}"
        return f", while {_are(ranks)} in {what}"

    @property
    def ran_out(self) -> str | None:
        """The advice for ranks that have unequal numbers of batches."""
        short = [s for s in self.states.values() if s.departure and s.departure.batches is not None]
        if not short or len(short) == len(self.states):
            return None
        assert short[0].departure and short[0].departure.batches is not None
        whose = name_ranks([state.rank for state in short]).capitalize()
        owner = f"{whose}'s loader" if len(short) == 1 else f"The loaders of {whose.lower()}"
        count = short[0].departure.batches
        return (
            f"{owner} ran out after {count:,} batch{'es' * (count != 1)}. "
            "Give every rank as many batches, or use model.join()."
        )


def _absent(case: _Case) -> _Words:
    first, standstill = case.first, case.first.standstill
    if first.waits is None and not case.culprits:
        wait = next((wait for wait in case.waits if wait.unknown), case.waits[0])
        summary = f"{_are(wait.ranks)} in {_name(wait.operation)}, and the rest left no dump"
        advice = f"Look at the logs and hosts of {name_ranks(wait.unknown)}."
        return _Words(summary, advice, None)
    if first.waits is None:
        return _absent_from_dumps(case)
    location = None if first.on_device else first.location
    where = first.where
    if first.activity in ("running", "polling") and not (first.on_device or first.is_silent):
        where = where.replace("stuck", "busy" if first.activity == "running" else "polling", 1)
    summary = f"{case.who('is', 'are')} {where}{_at(location)}{case.others}"
    if first.on_device:
        advice = "Restart, and leave out its host if it happens again; see dmesg for an Xid."
        return _Words(summary, advice, True)
    if first.is_silent and first.activity == "running":
        advice = "It holds the GIL there, and is computing. If that does not end, mend that line."
        return _Words(summary, advice, None, location)
    if first.is_silent:
        cause = "It holds the GIL there, or is stopped" if location else "It is frozen or cut off"
        advice = f"{cause}. Restart, and leave out its host if it happens again."
        return _Words(summary, advice, True, location)
    if any(state.end for state in case.waiting):
        advice = (
            "They gave up at the process group's timeout. Do that work before the job or on all "
            "ranks, or raise the timeout in init_process_group."
        )
        return _Words(summary, advice, False, location)
    if standstill and first.activity == "running":
        advice = "If that is long work, let it finish. If it is an endless loop, mend the script."
        return _Words(summary, advice, None, location)
    advice = (
        "Unless that line is just slow, find what it waits for, give that a timeout, and restart."
    )
    return _Words(summary, advice, None if first.activity == "polling" else True, location)


def _absent_from_dumps(case: _Case) -> _Words:
    recording = case.first.recording
    if recording and any(each.state == "queued" for each in recording.operations):
        what = case.who("is", "are") + " stuck in a GPU kernel before the collective"
    else:
        what = case.who("never came to the collective")
        what += "" if recording else " and left no dump"
    advice = "Look at the stack and the log there: dumps do not show what a rank does instead."
    return _Words(what + case.others, advice, None)


def _mismatch(case: _Case) -> _Words:
    if case.circle and all(wait.operation.peer is not None for wait in case.circle):
        return _transfers_in_circle(case)
    own, theirs = case.own, case.theirs
    if case.aborted and case.culprits and not (own and theirs):
        return _aborted_by_gloo(case)
    if not case.culprits:
        own, theirs = case.waits[0], case.waits[1] if len(case.waits) > 1 else None
    assert own is not None
    call, other = own.operation, (theirs or own).operation
    groups = [f" in group {wait.group}" for wait in (own, theirs or own)]
    groups = groups if groups[0] != groups[1] else ["", ""]
    summary = f"{_are(own.ranks)} in {_name(call)}{groups[0]}{_at(call.location)}"
    if theirs:
        summary += f", while {_are(theirs.ranks)} in {_name(other)}{groups[1]}"
        summary += "" if case.culprits else _at(other.location)
    if case.ran_out:
        advice = case.ran_out
    elif call.caller == "DDP" and call.name == "broadcast":
        advice = (
            "DDP's forward pass broadcasts the buffers. Call model.module where only some ranks "
            "run it, as in an evaluation, or run it on every rank."
        )
    elif case.is_mismatch and call.name == other.name and _is_one_call(call, other.location):
        advice = _SAME_SHAPE
    else:
        advice = _SAME_ORDER
    return _Words(summary, advice, False, call.location if case.culprits else None)


def _transfers_in_circle(case: _Case) -> _Words:
    ranks = [rank for wait in case.circle for rank in wait.ranks]
    call = (case.own if case.culprits and case.own else case.circle[0]).operation
    names = " and ".join(sorted({wait.operation.name for wait in case.circle}))
    summary = f"{name_ranks(ranks)} wait for each other in {names}{_at(call.location)}"
    advice = "Have one side send first and the other receive first, or use batch_isend_irecv."
    return _Words(summary, advice, False, call.location)


def _aborted_by_gloo(case: _Case) -> _Words:
    """Of a rank that is aborted for being sent too much, only the line is known."""
    wait, line = case.waits[0], case.aborted[0].location
    call, aborted = wait.operation, name_ranks([state.rank for state in case.aborted])
    location = case.first.location or call.location
    if line is None or _is_one_call(call, line):
        less = f"less than the {_amount(call)} of {name_ranks(wait.ranks)}"
        summary = f"{aborted} gave {call.name} {less}{_at(location)}"
        return _Words(summary, f"Gloo aborts on that. {_SAME_SHAPE}", False, location)
    summary = (
        f"{aborted} made another collective{_at(line)}, while {_are(wait.ranks)} in "
        f"{_name(call)}{_at(call.location)}"
    )
    advice = case.ran_out or _SAME_ORDER
    return _Words(summary, f"Gloo aborts on that. {advice}", False, location)


def _is_one_call(call: Operation, line: Location | None) -> bool:
    """DDP's sizes are the model's, so no padding helps there."""
    return call.location == line and call.caller != "DDP"


def _left(case: _Case) -> _Words:
    first = case.first
    location = first.departure.location if first.departure else None
    how = "exited with code 0" if first.end else "ended its script"
    steps = "" if first.step is None else f" after {counted(first.step, 'step')}"
    advice = case.ran_out or "Make the decision to stop together, by all-reducing a flag."
    return _Words(f"{case.who(how)}{steps}{_at(location)}{case.others}", advice, False, location)


def _raised(case: _Case) -> _Words:
    first, standstill = case.first, case.first.standstill
    assert standstill is not None
    stuck = f"in {case.own.operation.name}" if case.own else "handling it"
    summary = (
        f"{case.who('raised')} {first.raised}{_at(standstill.raised_at)}, and got stuck "
        f"{stuck}{_at(first.location)}{case.others}"
    )
    advice = (
        "Mend that error, and let no `except:` or `finally:` run a collective or wait for ever."
    )
    return _Words(summary, advice, False, standstill.raised_at)


def _loader(case: _Case) -> _Words:
    first, standstill = case.first, case.first.standstill
    assert standstill is not None
    if standstill.worker is None:
        what = f"{case.who('is', 'are')} stuck loading a batch"
    else:
        what = f"{case.who('waits', 'wait')} for loader worker {standstill.worker}, which is stuck"
    what += f" on {first.raised}" if first.raised else ""
    advice = (
        "Skip or repair the sample that it is stuck on, and give the DataLoader a timeout. A "
        "restart helps only if the storage was at fault."
    )
    return _Words(f"{what}{_at(first.location)}{case.others}", advice, None, first.location)


def _never_joined(case: _Case) -> _Words:
    first, standstill, size = case.first, case.first.standstill, len(case.states)
    if standstill is None or first.activity != "creating_group":
        where = f"{case.who('is', 'are')} {first.where}{_at(first.location)}"
        advice = "Every rank must create each group, in the same order, also one that it is not in."
        if standstill is None or first.activity != "waiting":
            advice = "Find what keeps it from creating the group with the others."
        helps = False if first.activity == "waiting" else None
        return _Words(where + case.others, advice, helps, first.location)
    summary = f"{case.who('is', 'are')} in {standstill.call}{_at(first.location)}"
    asked = [s.standstill.asked_rank for s in case.states.values() if s.standstill]
    if standstill.asked_size not in (None, size):
        summary += f" with world_size={standstill.asked_size}, but {size} were launched"
        advice = "Leave world_size out, or take it from WORLD_SIZE."
    elif None not in asked and len(set(asked)) < len(asked):
        summary += ", and several gave the same rank"
        advice = "Leave rank out, or take it from RANK."
    elif case.culprits:
        summary += case.others
        advice = "Every rank must create each group, in the same order, also one that it is not in."
    else:
        advice = (
            "Check that all ranks ask for the same groups, and that they reach MASTER_ADDR and "
            "each other (GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME, firewalls)."
        )
        return _Words(f"{summary}, which does not end", advice, None, first.location)
    return _Words(summary, advice, False, first.location)


def _all_stuck(case: _Case) -> _Words:
    first = case.first
    where = first.where.replace("stuck", "polling", first.activity == "polling")
    summary = f"{case.who('is', 'are')} {where}{_at(first.location)}, outside any collective"
    advice = "Find what that line waits for, such as a file, a lock, storage or a service."
    return _Words(
        summary, f"{advice} A restart helps only once that is back.", None, first.location
    )


def _in_flight(case: _Case) -> _Words:
    if case.culprits:
        call = case.overtaken[case.first.rank].operation
        summary = (
            f"the GPU{'s' * (len(case.culprits) > 1)} of {name_ranks(case.culprits)} never "
            f"finished a collective that the peers did: {_name(call)}{_at(call.location)}"
        )
        advice = "Restart without those GPUs, and see dmesg on their hosts for an Xid."
        return _Words(summary, advice, True, call.location)
    if not any(state.recording for state in case.states.values()):
        advice = (
            "Without the flight recorder, a mismatch looks like a fault of the network. Compare "
            "the ranks in `nvres stacks`, and do not set TORCH_FR_BUFFER_SIZE=0."
        )
        return _Words("every rank is in a collective that does not end", advice, None)
    advice = "Restart, and have the network and these devices checked; see dmesg for an Xid."
    whole = next((wait for wait in case.waits if not wait.missing), None)
    if whole is None:
        summary = f"every rank is in a collective that does not end{_at(case.first.location)}"
        return _Words(summary, advice, True, case.first.location)
    call = whole.operation
    summary = f"{name_ranks(whole.ranks)} entered {_name(call)}{_at(call.location)}"
    return _Words(f"{summary}, and it does not end", advice, True, call.location)


def _debugger(case: _Case) -> _Words:
    location = case.first.location
    summary = f"{case.who('is', 'are')} at a prompt{_at(location)}{case.others}"
    return _Words(summary, "Answer it, or take the breakpoint out.", False, location)


_WORDS: dict[Reason, Callable[[_Case], _Words]] = {
    "absent": _absent,
    "mismatch": _mismatch,
    "left": _left,
    "raised": _raised,
    "loader": _loader,
    "never_joined": _never_joined,
    "all_stuck": _all_stuck,
    "in_flight": _in_flight,
    "debugger": _debugger,
}


def _at(location: Location | None) -> str:
    return f" at {location}" if location else ""


def _are(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def _amount(call: Operation) -> str:
    return counted(call.elements, _UNITS.get(call.dtype) or f"{call.dtype.lower()} value".strip())


def _name(call: Operation) -> str:
    """As in "DDP's all_reduce of 68 floats"."""
    name = f"{call.caller}'s {call.name}" if call.caller else call.name
    if call.peer is not None:
        return f"{name} {'to' if call.name == 'send' else 'from'} rank {call.peer}"
    return f"{name} of {_amount(call)}" if call.elements else name


def _view(wait: Wait) -> CollectiveView:
    return CollectiveView(
        ranks=tuple(sorted(wait.ranks)),
        name=wait.operation.name,
        sizes=wait.operation.sizes,
        location=wait.operation.location,
        group=wait.group,
        missing=tuple(sorted((*wait.missing, *wait.unknown))),
    )
