"""--preflight: holds the first launch back until the hosts and their links have been tested.

Each node checks itself when it says hello. Then come rounds in which all run collectives in pairs,
and then one verdict on each. A node that comes once the job trains can only check itself.
"""

from collections.abc import Callable, Iterator

from nvres.wire.preflight import LINK_SECONDS, HostChecked, LinkTested, Pair, Probe
from nvres_collector.control.nodes import Node
from nvres_collector.control.pairing import Link, Links
from nvres_collector.control.preflight_verdicts import Verdicts, is_silent
from nvres_collector.control.protocol import RestartProtocol

_MOST_SECONDS = 28.0
_SECONDS_FOR_ALL_CHECKS = 12.0
"""After this, the rounds begin once most nodes have checked themselves."""
_DELIVERY_SECONDS = 1.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 12
"""Since the last node joined. With fewer, all pairs may look alike for a slow host in each."""
_SECONDS_FOR_LATECOMERS = 3.0
"""A spare that was started with the others learns of the job a little after them."""
_SECONDS_FOR_A_SPARE = 15.0
"""From the beginning of the tests until a job that lacks a host stops."""


class Preflight:
    def __init__(self, protocol: RestartProtocol, retire: Callable[[Node, str], None]) -> None:
        self._job, self._protocol, self._probes = protocol.job, protocol, protocol.job.state.probes
        self._verdicts = Verdicts(protocol.job, retire)

    def admit(self, node: Node) -> None:
        if node.launcher and node.launcher.preflight and node.role != "retired":
            self._probes.ask_to_check(node.id, self._job.now)

    def hear(self, node: Node, answer: HostChecked | LinkTested) -> None:
        """A late answer counts too, but not a repeat from a new agent."""
        probes = self._probes
        if (probed := probes.by_node.get(node.id)) is None or not self.probe_for(node):
            return
        if isinstance(answer, HostChecked):
            if probed.checked is None:
                probes.note_checked(node.id, answer)
                probes.allow_rounds(_MOST_ROUNDS)
        elif answer.number in dict(probed.partners).keys() - {x.number for x in probed.answers}:
            probes.note_tested(node.id, answer)

    def probe_for(self, node: Node) -> Probe | None:
        job, probed = self._job, self._probes.by_node.get(node.id)
        if probed is None or node.role == "retired" or job.phase.is_over:
            return None
        return probed.probe if not job.nodes.launches or node.id in self._probes.unjudged else None

    def check_deadlines(self) -> None:
        job, probes = self._job, self._probes
        for name, asked in (probes.checking | probes.testing).items():
            node = job.nodes.by_id[name]
            allowed = probe.seconds + _DELIVERY_SECONDS if (probe := self.probe_for(node)) else 0
            if job.clock.since(asked) >= allowed or is_silent(job, node):
                probes.stop_waiting(name)
        if job.nodes.launches and not job.phase.is_over:
            for name in sorted(probes.unjudged.keys() - probes.checking.keys()):
                self._verdicts.give_late(job.nodes.by_id[name])

    def advance(self) -> bool:
        """Whether workers may be started."""
        job, probes = self._job, self._probes
        if probes.began is None:
            is_needed = probes.first_began is None or job.nodes.room()
            if job.nodes.launches or not (probes.unjudged and is_needed):
                return True
            probes.begin(job.now)
        assert probes.began is not None
        spent = job.clock.since(probes.began)
        most_check = 2 * len(probes.checking) > len(probes.by_node) and spent < _MOST_SECONDS
        awaits_first_checks = not probes.rounds and (spent < _SECONDS_FOR_ALL_CHECKS or most_check)
        if probes.testing or (probes.checking and awaits_first_checks):
            return False
        if self._begin_round(_MOST_SECONDS - spent - _DELIVERY_SECONDS):
            return False
        awaits_spares = job.nodes.settings.max_nodes > 1 and spent < _SECONDS_FOR_LATECOMERS
        if awaits_spares or (probes.checking and spent < _MOST_SECONDS):
            return False
        probes.end()
        done = [node for node in self._candidates() if node.id not in probes.checking]
        self._verdicts.give(done, Links(self._results()), spent)
        return True

    def stop_without_spare(self, shortage: str) -> bool:
        """For a job that has too few nodes. False unless that is because it has left some out."""
        job, finding, began = self._job, self._probes.finding, self._probes.first_began
        if job.nodes.launches or finding is None or began is None:
            return False
        if job.clock.since(began) >= min(_SECONDS_FOR_A_SPARE, job.nodes.settings.node_timeout):
            why = f"The job stopped before its first step, as it has no spare: {shortage}."
            lines = [*(finding.evidence or [finding.summary]), why]
            self._protocol.stop("\n".join(lines), advice=finding.advice)
        return True

    # The rounds

    def _begin_round(self, left: float) -> bool:
        job, probes = self._job, self._probes
        if probes.rounds >= probes.last_round or left < LINK_SECONDS:
            return False
        able = {name: checked for name, checked in self._able() if checked.port}
        most_have_gpus = 2 * sum(checked.gpus > 0 for checked in able.values()) >= len(able)
        on_gpus = probes.on_gpus if probes.rounds else most_have_gpus
        names = [name for name, checked in able.items() if bool(checked.gpus) == on_gpus]
        links = Links(self._results(), by_fastest=probes.rounds < _MOST_ROUNDS // 2)
        # The last one of an odd number is left over, so that should not always be the same.
        pairs = links.pair_up(names[::-1] if probes.rounds % 2 else names, probes.rounds)
        has_suspects = links.good.intersection(names) and not all(map(links.is_settled, names))
        if not (has_suspects or any(self._can_tell_more(links, *pair) for pair in pairs)):
            probes.allow_rounds(0)
            return False
        probes.begin_round(on_gpus=on_gpus)
        # After a failure, both ends start CUDA and NCCL again before they answer. That may take all
        # the time there is, but for one more round, which clears an innocent end that is ready.
        seconds = max(LINK_SECONDS, left - LINK_SECONDS - 2 * _DELIVERY_SECONDS)
        for pair in pairs:
            leader, other = sorted(pair, key=lambda name: not able[name].address)
            place, gpus = able[leader], min(able[name].gpus for name in pair)
            for name, partner in ((leader, other), (other, leader)):
                address, port = place.address or "localhost", place.port or 0
                probe = Probe(seconds, Pair(probes.rounds, name == leader, address, port, gpus))
                probes.ask_to_test(name, partner, probe, job.now)
                job.nodes.renew_order(name)
        return True

    def _able(self) -> Iterator[tuple[str, HostChecked]]:
        for node in self._candidates():
            checked = self._probes.by_node[node.id].checked
            if checked and self._probes.is_ready(node.id) and not is_silent(self._job, node):
                yield node.id, checked

    def _can_tell_more(self, links: Links, one: str, other: str) -> bool:
        rounds = _MOST_ROUNDS - (self._probes.last_round - self._probes.rounds)
        is_new = links.are_new(one, other)
        if links.is_settled(one) and links.is_settled(other):
            # A host that is cut off from one good host should meet another.
            is_open = rounds < _LEAST_ROUNDS or links.bad_links(one) or links.bad_links(other)
            return bool(is_new and is_open) or other in links.to_repeat(one)
        return is_new or rounds < _LEAST_ROUNDS

    def _results(self) -> dict[str, list[Link]]:
        """But for a wrong sum, a link counts only if both ends were ready, and have answered."""
        by_node = self._probes.by_node
        answers = {(name, x.number): x for name, each in by_node.items() for x in each.answers}
        by_host: dict[str, list[Link]] = {name: [] for name in by_node}
        for name, probed in by_node.items():
            for number, partner in probed.partners:
                own, other = answers.get((name, number)), answers.get((partner, number))
                if wrong := next((end for end in (own, other) if end and end.is_wrong), None):
                    link = Link(number, partner, 0, wrong.problem, wrong.seconds, is_wrong=True)
                    by_host[name].append(link)
                elif own and other and all(end.rate or end.problem for end in (own, other)):
                    rate, problem = (
                        min(own.rate or 0, other.rate or 0),
                        own.problem or other.problem,
                    )
                    by_host[name].append(Link(number, partner, rate, problem, own.seconds))
        return by_host

    def _candidates(self) -> list[Node]:
        nodes = (self._job.nodes.by_id[name] for name in self._probes.by_node)
        return sorted((n for n in nodes if n.role in ("active", "spare")), key=lambda n: n.host)
