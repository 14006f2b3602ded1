"""--preflight: holds the first launch back until the hosts and their links have been tested.

Each node checks itself when it says hello. Then come rounds in which all run collectives in pairs,
and then one verdict on each. A node that comes once the job trains can only check itself.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nvres.wire import limits
from nvres.wire.preflight import CHECK_SECONDS, LINK_SECONDS, HostChecked, LinkTested, Pair, Probe
from nvres.wire.text import clip, counted, plain, size
from nvres.wire.views import Finding
from nvres_collector.control.nodes import Node
from nvres_collector.control.pairing import STRIKES, Link, Links
from nvres_collector.control.probes import Verdict
from nvres_collector.control.protocol import RestartProtocol

MOST_SECONDS = 28.0
_ROUND_SECONDS = 2 * LINK_SECONDS
"""After a failure, a node starts its probes again before it answers."""
_DELIVERY_SECONDS = 1.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 7
"""With fewer, every pair might have had one slow host in it, and so look alike."""
_SECONDS_FOR_LATECOMERS = 3.0
"""A spare that was started with the others learns of the job a little after them."""
_SECONDS_FOR_A_SPARE = 15.0
"""From the beginning of the tests until a job that lacks a host stops."""
_MOST_NAMED = 5
_CHECK_THE_LINK = "check its cables, adapters and switch ports"


class _Judged(NamedTuple):
    node: Node
    verdict: Verdict
    why: str = ""
    fix: str = ""


class Preflight:
    def __init__(self, protocol: RestartProtocol, retire: Callable[[Node, str], None]) -> None:
        self._job, self._protocol, self._retire = protocol.job, protocol, retire
        self._probes = protocol.job.state.probes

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
            if job.clock.since(asked) >= allowed or not self._is_heard(node):
                probes.stop_waiting(name)
        if job.nodes.launches and not job.phase.is_over:
            for name in sorted(probes.unjudged.keys() - probes.checking.keys()):
                self._conclude_late(job.nodes.by_id[name])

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
        awaits_first_checks = not probes.rounds and spent < CHECK_SECONDS + _DELIVERY_SECONDS
        if probes.testing or (probes.checking and awaits_first_checks):
            return False
        if self._begin_round(min(_ROUND_SECONDS, MOST_SECONDS - spent - _DELIVERY_SECONDS)):
            return False
        awaits_spares = job.nodes.settings.max_nodes > 1 and spent < _SECONDS_FOR_LATECOMERS
        if awaits_spares or (probes.checking and spent < MOST_SECONDS):
            return False
        self._conclude(spent)
        return True

    def stop_without_spare(self, shortage: str) -> bool:
        """For a job that has too few nodes. False unless that is because it has left some out."""
        job, finding, began = self._job, self._probes.finding, self._probes.first_began
        if job.nodes.launches or finding is None or began is None:
            return False
        if job.clock.since(began) >= min(_SECONDS_FOR_A_SPARE, job.nodes.settings.node_timeout):
            why = f"The job stopped before its first step, as it has no spare: {shortage}."
            self._protocol.stop(f"{finding.summary}\n{why}\n{finding.advice}")
        return True

    # The rounds

    def _begin_round(self, seconds: float) -> bool:
        job, probes = self._job, self._probes
        if probes.rounds >= probes.last_round or seconds < LINK_SECONDS:
            return False
        able = {name: checked for name, checked in self._able() if checked.port}
        most_have_gpus = 2 * sum(checked.gpus > 0 for checked in able.values()) >= len(able)
        on_gpus = probes.on_gpus if probes.rounds else most_have_gpus
        names = [name for name, checked in able.items() if bool(checked.gpus) == on_gpus]
        links = self._links()
        # The last one of an odd number is left over, so that should not always be the same.
        pairs = links.pair_up(names[::-1] if probes.rounds % 2 else names)
        if not any(self._can_tell_more(links, *pair) for pair in pairs):
            probes.allow_rounds(0)
            return False
        probes.begin_round(on_gpus=on_gpus)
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
            if (checked := self._probes.by_node[node.id].checked) and self._is_heard(node):
                yield node.id, checked

    def _can_tell_more(self, links: Links, one: str, other: str) -> bool:
        rounds, is_new = self._probes.rounds, not links.have_met(one, other)
        if links.is_settled(one) and links.is_settled(other):
            return is_new and rounds < _LEAST_ROUNDS
        return is_new or bool(links.good) or rounds < STRIKES

    def _links(self) -> Links:
        """A link counts only if both of its ends were ready for it, and have answered."""
        by_node = self._probes.by_node
        answers = {(name, x.number): x for name, each in by_node.items() for x in each.answers}
        by_host: dict[str, list[Link]] = {name: [] for name in by_node}
        for name, probed in by_node.items():
            for number, partner in probed.partners:
                own, other = answers.get((name, number)), answers.get((partner, number))
                if own and other and all(end.rate or end.problem for end in (own, other)):
                    rate, problem = (
                        min(own.rate or 0, other.rate or 0),
                        own.problem or other.problem,
                    )
                    by_host[name].append(Link(number, partner, rate, problem, own.seconds))
        return Links(by_host)

    def _candidates(self) -> list[Node]:
        nodes = (self._job.nodes.by_id[name] for name in self._probes.by_node)
        return sorted((n for n in nodes if n.role in ("active", "spare")), key=lambda n: n.host)

    def _is_heard(self, node: Node) -> bool:
        return self._job.contact.silence(node) < self._job.contact.reach_seconds

    # The verdicts

    def _conclude(self, seconds: float) -> None:
        job, probes, links = self._job, self._probes, self._links()
        nodes = [node for node in self._candidates() if node.id not in probes.checking]
        checks = [probes.by_node[node.id].checked for node in nodes]
        has_partners = sum(bool(checked and checked.port) for checked in checks) > 1
        judged = [self._judge(node, links if has_partners else None) for node in nodes]
        news = [each for each in judged if each.verdict != probes.by_node[each.node.id].verdict]
        probes.end()
        for name in probes.unjudged.keys() - probes.checking.keys() - {n.id for n in nodes}:
            probes.judge(name, "unknown")  # It has left the job.
        for each in judged:
            probes.judge(each.node.id, each.verdict)
        self._leave_out([each for each in news if each.verdict == "failed"], len(judged))
        self._tell_of_doubts([each for each in news if each.verdict == "unknown"], links)
        self._prefer_passed(judged)
        if any(each.verdict == "passed" for each in news):
            passed = [each.node for each in judged if each.verdict == "passed"]
            count = counted(sum(node.launcher is not None for node in job.nodes), "host")
            count = count if len(passed) == len(job.nodes.by_id) else f"{len(passed):,} of {count}"
            self._tell_of_passed(passed, f"{count} passed in {seconds:.1f} s{self._rates(links)}")

    def _conclude_late(self, node: Node) -> None:
        judged = self._judge(node, None)
        if why := self._probes.slow_hosts.get(node.host):
            self._retire(node, f"it failed its preflight: {why}")
        elif judged.verdict == "failed":
            self._leave_out([judged], 1)
        elif judged.verdict == "passed":
            text = f"{node.host} passed its own checks; it came too late for a test of its links"
            self._tell_of_passed([node], text)
        elif node.role == "spare":
            self._tell_of_doubts([judged], Links({}))
            self._job.nodes.stand_by(node)
        self._probes.judge(node.id, judged.verdict)
        self._job.nodes.renew_order(node.id)

    def _judge(self, node: Node, links: Links | None) -> _Judged:
        if (checked := self._probes.by_node[node.id].checked) is None:
            return _Judged(node, "unknown", "it did not answer")
        if checked.problem:
            return _Judged(node, "failed", checked.problem, checked.fix)
        if links and links.is_bad(node.id):
            why = self._results(links.strikes(node.id))
            why = f"{why}, while other hosts reach {_speed(links.typical or 0)}"
            self._probes.note_slow_host(node.host, why)
            return _Judged(node, "failed", why, _CHECK_THE_LINK)
        if checked.doubt:
            return _Judged(node, "unknown", checked.doubt)
        if links is None or node.id in links.good:
            return _Judged(node, "passed")
        if own := links.by_host[node.id]:
            return _Judged(node, "unknown", self._results(own))
        return _Judged(node, "unknown", "its links could not be tested")

    def _leave_out(self, failed: list[_Judged], of: int) -> None:
        if not failed:
            return
        job, first = self._job, failed[0]
        hosts = _hosts([each.node for each in failed])
        lines = [f"{each.node.host} failed its preflight: {each.why}" for each in failed]
        advice = f"On {first.node.host}, {first.fix}. Until then, leave it out or add a spare."
        # What all hosts have in common lies in the job's software or settings.
        are_alike = len(failed) == of and len(hosts) > 1 and len({x.why for x in failed}) == 1
        if are_alike:
            lines, advice = [f"every host failed its preflight: {first.why}"], f"Fix: {first.fix}."
            job.record("health", lines[0])
        for each, line in zip(failed, lines, strict=False) if not are_alike else ():
            job.record("health", line, hosts=(each.node.host,), verdict="failed_preflight")
        for each in failed:
            self._retire(each.node, f"it failed its preflight: {each.why}")
        self._say(lines)
        if not job.nodes.launches:
            earlier = self._probes.finding.evidence if self._probes.finding else ()
            lines = _first_of([*earlier, *lines])
            finding = Finding(
                kind="preflight",
                summary="\n".join(lines),
                advice=advice,
                evidence=tuple(lines),
                restart_helps=False,
            )
            self._probes.note_finding(finding)

    def _tell_of_doubts(self, unknown: list[_Judged], links: Links) -> None:
        lines = [f"{each.node.host} could not be judged: {each.why}" for each in unknown]
        if (linked := [x.node for x in unknown if links.by_host.get(x.node.id)]) and not links.good:
            lines = [
                f"the links between {_names(_hosts(linked))} are bad, and with no good host to "
                f"pair them with, none is blamed: on {linked[0].host}, "
                + self._results(links.by_host[linked[0].id]),
                *(a for a, x in zip(lines, unknown, strict=True) if not links.by_host[x.node.id]),
            ]
        lines = [f"preflight: {line}" for line in lines]
        for line in _first_of(lines):
            self._job.record("health", line)
        self._say(lines)

    def _tell_of_passed(self, passed: list[Node], text: str) -> None:
        lines = [f"preflight: {text}"]
        for node in passed:
            if (checked := self._probes.by_node[node.id].checked) and checked.warning:
                lines.append(f"a warning for {node.host}: {checked.warning}")
        more = {"hosts": tuple(_hosts(passed)), "verdict": "passed_preflight"}
        self._job.record("health", lines[0], detail="\n".join(_first_of(lines[1:])), **more)
        self._say(lines)

    def _prefer_passed(self, judged: list[_Judged]) -> None:
        """A host that could not be judged is not blamed, but used only if no other is there."""
        nodes = self._job.nodes
        unknown = [each.node for each in judged if each.verdict == "unknown"]
        passed = [each.node for each in judged if each.verdict == "passed"]
        extra = sum(node.role == "spare" and self._is_heard(node) for node in passed) - nodes.room()
        active = [node for node in unknown if node.role == "active"][: max(0, extra)]
        for node in [node for node in unknown if node.role == "spare"] + active:
            nodes.stand_by(node)
        if active:
            nodes.choose_master(None)
            self._say([f"preflight: a spare takes the place of {node.host}" for node in active])

    def _rates(self, links: Links) -> str:
        if links.typical is None:
            return ", with no link to test" if self._probes.rounds == 0 else ""
        backend = "NCCL, for each GPU" if self._probes.on_gpus else "gloo"
        text = f"; all-reduce between two hosts runs at {_speed(links.typical)} ({backend})"
        slowest = min(links.good, key=links.best.__getitem__)
        if len(links.good) == 2 or links.best[slowest] > 0.75 * links.typical:
            return text
        host = self._job.nodes.by_id[slowest].host
        return f"{text}, and at {_speed(links.best[slowest])} on the slowest, {host}"

    def _results(self, links: Sequence[Link]) -> str:
        """As in "all-reduce with node1 and node3 ran at 2 MB/s or less"."""
        partners = _names(_hosts([self._job.nodes.by_id[link.partner] for link in links]))
        if best := max(link.rate for link in links):
            return f"all-reduce with {partners} ran at {_speed(best)} at best"
        return f"all-reduce with {partners} failed ({links[-1].problem})"

    def _say(self, lines: list[str]) -> None:
        if lines:
            self._job.state.timeline.say("\n".join(_first_of(lines)), self._job.now)


def _first_of(lines: list[str]) -> list[str]:
    shown = [clip(plain(line), limits.LINE_CHARS) for line in lines[:_MOST_NAMED]]
    return shown + [f"and {len(lines) - _MOST_NAMED:,} more"] * (len(lines) > _MOST_NAMED)


def _hosts(nodes: list[Node]) -> list[str]:
    return sorted({node.host for node in nodes})


def _names(hosts: list[str]) -> str:
    *others, last = hosts[:_MOST_NAMED]
    if more := len(hosts[_MOST_NAMED:]):
        others, last = [*others, last], f"{more:,} more"
    return f"{', '.join(others)} and {last}" if others else last


def _speed(rate: float) -> str:
    return f"{size(rate)}/s"
