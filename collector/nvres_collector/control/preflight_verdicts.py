"""What --preflight concludes of each host, what it then does with the host, and what it says."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nvres.wire import limits
from nvres.wire.text import clip, counted, plain, size
from nvres.wire.views import Finding, HostVerdict
from nvres_collector.control.job import Job
from nvres_collector.control.nodes import Node
from nvres_collector.control.pairing import Link, Links
from nvres_collector.control.probes import Verdict

_MOST_NAMED = 5
_CHECK_THE_LINK = "check its cables, adapters, switch ports and firewall"
_CHECK_THE_SUMS = "run NVIDIA's diagnostics (`dcgmi diag -r 3`), and test memory and adapters"
_IF_IN_DOUBT = (
    "Run `nvres doctor` on each host named, and check its links. After a wrong sum, go on without "
    "both ends until they have been tested."
)

_Warning = tuple[str, Sequence[str]]
"""A line, and the hosts that it is about."""


class _Judged(NamedTuple):
    node: Node
    verdict: Verdict
    why: str = ""
    """For one that has passed, a warning."""
    fix: str = ""
    is_proven: bool = False
    """Only then does the verdict go on the host's record, which outlasts the job."""
    has_wrong_sum: bool = False


class Verdicts:
    def __init__(self, job: Job, retire: Callable[[Node, str], None]) -> None:
        self._job, self._probes, self._retire = job, job.state.probes, retire

    def give(self, nodes: list[Node], links: Links, seconds: float) -> None:
        """Before the first launch. If a spare comes and it is called again, it tells only news."""
        probes = self._probes
        checks = [probes.by_node[node.id].checked for node in nodes]
        has_partners = sum(bool(checked and checked.port) for checked in checks) > 1
        judged = [self._judge(node, links if has_partners else None) for node in nodes]
        judged.sort(key=lambda each: not each.has_wrong_sum)  # Long lists are cut short.
        news = [
            each
            for each in judged
            if each.has_wrong_sum or each.verdict != probes.by_node[each.node.id].verdict
        ]
        for each in judged:
            probes.judge(each.node.id, each.verdict)
        for gone in sorted(probes.unjudged.keys() - probes.checking.keys()):
            probes.judge(gone, "unknown")
        self._leave_out(_those(news, "failed"), of=len(judged))
        self._tell_of_doubts(_those(news, "unknown"), links)
        self._prefer_passed(judged, links)
        if passed := _those(news, "passed"):
            count, total = len(_those(judged, "passed")), len(self._job.nodes.by_id)
            hosts = ("" if count == total else f"{count:,} of ") + counted(total, "host")
            self._tell_of_passed(passed, f"{hosts} passed in {seconds:.1f} s{self._rates(links)}")

    def give_late(self, node: Node) -> None:
        """Collectives with hosts that train would slow them, and take their GPUs' memory."""
        judged = self._judge(node, None)
        self._probes.judge(node.id, judged.verdict)
        self._job.nodes.renew_order(node.id)
        if node.role != "spare":
            return
        if why := self._probes.slow_hosts.get(node.host):
            self._retire(node, f"it failed its preflight: {why}")
        elif judged.verdict == "failed":
            self._leave_out([judged], of=1)
        elif judged.verdict == "unknown":
            self._tell_of_doubts([judged], Links({}))
            self._job.nodes.stand_by(node)
        else:
            # It gets no verdict, which would clear its record of a slow link.
            text = f"{node.host} passed its own checks; it came too late for a test of its links"
            self._job.record("health", f"preflight: {text}")
            self._say([f"preflight: {text}"])
            self._warn(_warnings([judged]))

    def _judge(self, node: Node, links: Links | None) -> _Judged:
        if (checked := self._probes.by_node[node.id].checked) is None:
            return _Judged(node, "unknown", "it did not answer")
        if checked.problem:
            return _Judged(node, "failed", checked.problem, checked.fix, checked.is_hardware)
        if links and (judged := self._judge_sums(node, links)):
            return judged
        if links and links.is_bad(node.id):
            strikes = links.strikes(node.id)
            partners = counted(len({link.partner for link in strikes}), "good host")
            why = f"{_result(strikes, partners)}, while others reach {_speed(links.typical)}"
            self._probes.note_slow_host(node.host, why)
            return _Judged(node, "failed", why, _CHECK_THE_LINK, is_proven=True)
        if is_silent(self._job, node):
            return _Judged(node, "unknown", "it has fallen silent")
        if checked.doubt:
            return _Judged(node, "unknown", checked.doubt)
        if links is None:
            return _Judged(node, "passed", checked.warning)
        if node.id not in links.good:
            own = links.by_host[node.id]
            return _Judged(
                node, "unknown", self._named(own) if own else "its links were not tested"
            )
        if bad := [link for link in links.bad_links(node.id) if not links.is_bad(link.partner)]:
            why = f"{self._named(bad)}, and either end may be at fault"
            return _Judged(node, "passed" if all(link.rate for link in bad) else "unknown", why)
        return _Judged(node, "passed", checked.warning, is_proven=self._was_compared(node, links))

    def _judge_sums(self, node: Node, links: Links) -> _Judged | None:
        """None unless it may be the cause of a wrong sum."""
        is_corrupt, own = node.id in links.corrupt, links.by_host[node.id]
        wrong = [link for link in own if link.is_wrong] if is_corrupt else links.wrong_sums(node.id)
        if not wrong:
            return None
        why = self._named(wrong)
        if is_corrupt:
            self._probes.note_slow_host(node.host, why)
        elif links.best[node.id] or len({link.partner for link in wrong}) == 1:
            why += "; either end may be at fault, and may corrupt training"
            return _Judged(node, "unknown", why, has_wrong_sum=True)
        # Where no sum is right, the job's software may be the cause.
        return _Judged(node, "failed", why, _CHECK_THE_SUMS, is_corrupt, has_wrong_sum=True)

    def _was_compared(self, node: Node, links: Links) -> bool:
        """Whether a slow link would have shown. That takes another host, and another pair."""
        by_id = self._job.nodes.by_id
        has_link = any(
            x.rate and by_id[x.partner].host != node.host for x in links.by_host[node.id]
        )
        return has_link and links.tested > 2

    def _leave_out(self, failed: list[_Judged], of: int) -> None:
        if not failed:
            return
        job, first = self._job, failed[0]
        lines = [f"{each.node.host} failed its preflight: {each.why}" for each in failed]
        advice = _fix(first) + " Until then, leave it out or add a spare." * first.is_proven
        if len(failed) == of and len(_hosts(failed)) > 1 and len({x.why for x in failed}) == 1:
            # What all hosts have in common lies in the job's software or settings.
            lines, advice = [f"every host failed its preflight: {first.why}"], f"Fix: {first.fix}."
            hosts = tuple(_hosts(failed))
            verdict: HostVerdict = "left_out_by_preflight"
            job.record("health", lines[0], detail=advice, hosts=hosts, verdict=verdict)
        else:
            for each, line in zip(failed, lines, strict=True):
                verdict = "failed_preflight" if each.is_proven else "left_out_by_preflight"
                job.record(
                    "health", line, detail=_fix(each), hosts=(each.node.host,), verdict=verdict
                )
        for each in failed:
            self._retire(each.node, f"it failed its preflight: {each.why}")
        self._say(lines)
        if not job.nodes.launches:
            old = self._probes.finding
            lines = _first_of([*((old.evidence or [old.summary]) if old else ()), *lines])
            evidence = tuple(lines) if len(lines) > 1 else ()
            finding = Finding(kind="preflight", summary=lines[0], advice=advice, evidence=evidence)
            self._probes.note_finding(finding)

    def _tell_of_doubts(self, unknown: list[_Judged], links: Links) -> None:
        def line(each: _Judged) -> _Warning:
            return f"preflight: {each.node.host} could not be judged: {each.why}", [each.node.host]

        lines = [line(each) for each in unknown if each.has_wrong_sum]
        unknown = [each for each in unknown if not each.has_wrong_sum]
        if not links.good and (linked := [x for x in unknown if links.by_host.get(x.node.id)]):
            results = [link for each in linked for link in links.by_host[each.node.id]]
            text = (
                f"preflight: {_result(results, _names(_hosts(linked)), 'between')}. With no good "
                "host to pair them with, none is blamed"
            )
            lines.append((text, _hosts(linked)))
            unknown = [each for each in unknown if not links.by_host[each.node.id]]
        self._warn([*lines, *map(line, unknown)])

    def _tell_of_passed(self, passed: list[_Judged], text: str) -> None:
        text, hosts = f"preflight: {text}", tuple(_hosts([x for x in passed if x.is_proven]))
        self._job.record("health", text, hosts=hosts, verdict="passed_preflight" if hosts else None)
        self._say([text])
        self._warn(_warnings(passed))

    def _prefer_passed(self, judged: list[_Judged], links: Links) -> None:
        """A host that could not be judged is not blamed, but used only if no other is there."""
        job, nodes = self._job, self._job.nodes
        unknown = [each.node for each in _those(judged, "unknown")]
        passed = {each.node.id for each in _those(judged, "passed")}
        # Workers on a silent host would only cost a restart. If it is heard again, it is a spare.
        if silent := [node for node in unknown if node.role == "active" and is_silent(job, node)]:
            nodes.choose_master(None)
        for node in silent:
            nodes.stand_by(node)
        doubts = {node.id: _doubt(links, node.id) for node in unknown}
        unknown.sort(key=lambda node: doubts[node.id])
        for node in [node for node in unknown if node.role == "spare"]:
            nodes.stand_by(node)
        ready = [
            node for node in job.contact.spare_nodes() if node.id in passed or node.id in doubts
        ]
        active = [node for node in unknown if node.role == "active"]
        swaps = zip(reversed(active), ready[nodes.room() :], strict=False)
        out = [n for n, spare in swaps if spare.id in passed or doubts[spare.id] < doubts[n.id]]
        for node in reversed(out):
            nodes.stand_by(node)
        if out:
            nodes.choose_master(None)
        self._warn([(f"preflight: a spare takes the place of {n.host}", [n.host]) for n in out])
        idle = {node.id for node in job.contact.spare_nodes()[nodes.room() :]}
        unused = {node.host for node in unknown if node.id in idle}
        used = {
            node.host for node in [*active, *ready] if node.id in doubts and node.id not in idle
        }
        if used and unused:
            guess = f"uses {_names(sorted(used))} and does without {_names(sorted(unused))}"
            text = f"preflight: with too few spares that passed, the job {guess}, which is a guess"
            self._warn([(text, sorted(used | unused))])

    def _rates(self, links: Links) -> str:
        if not links.good:
            return "" if self._probes.rounds else ", with no link to test"
        backend = "NCCL, for each GPU" if self._probes.on_gpus else "gloo"
        typical, rates = links.typical, [links.best[host] for host in links.good]
        text = f"; all-reduce between two hosts runs at {_speed(typical)} ({backend})"
        if max(rates) > 1.5 * min(rates):
            text += f"; hosts range from {_speed(min(rates))} to {_speed(max(rates))}"
        return text

    def _named(self, links: Sequence[Link]) -> str:
        hosts = {self._job.nodes.by_id[link.partner].host for link in links}
        return _result(links, _names(sorted(hosts)))

    def _warn(self, warnings: list[_Warning]) -> None:
        lines = [line for line, _ in warnings]
        about = [tuple(hosts) for _, hosts in warnings]
        rest = tuple(sorted({host for hosts in about[_MOST_NAMED:] for host in hosts}))
        for line, hosts in zip(_first_of(lines), [*about[:_MOST_NAMED], rest], strict=False):
            self._job.record(
                "health", line, detail=_IF_IN_DOUBT, hosts=hosts, verdict="doubted_by_preflight"
            )
        self._say(lines)

    def _say(self, lines: list[str]) -> None:
        if lines:
            self._job.state.timeline.say("\n".join(_first_of(lines)), self._job.now)


def is_silent(job: Job, node: Node) -> bool:
    """Unlike being out of reach, this is false of nodes that a new collector has yet to hear."""
    return job.contact.silence(node) >= job.contact.reach_seconds


def _doubt(links: Links, node: str) -> tuple[int, int, bool]:
    """Higher if more speaks against the node. Having no result is like one bad link."""
    wrong = {link.partner for link in links.wrong_sums(node)}
    is_good = node in links.good
    bad = {link.partner for link in (links.bad_links(node) if is_good else links.by_host[node])}
    return len(wrong), max(len(bad), 1), not is_good


def _those(judged: list[_Judged], verdict: Verdict) -> list[_Judged]:
    return [each for each in judged if each.verdict == verdict]


def _warnings(passed: list[_Judged]) -> list[_Warning]:
    warned = ((each.node.host, each.why) for each in passed if each.why)
    return [(f"preflight: a warning for {host}: {why}", [host]) for host, why in warned]


def _fix(failed: _Judged) -> str:
    return f"To use {failed.node.host}, {failed.fix}."


def _result(links: Sequence[Link], others: str, preposition: str = "with") -> str:
    """As in "all-reduce with node1 and node3 ran at 2 MB/s at best"."""
    best = max(link.rate for link in links)
    how = f"ran at {_speed(best)} at best" if best else f"failed ({links[-1].problem})"
    return f"all-reduce {preposition} {others} {how}"


def _first_of(lines: list[str]) -> list[str]:
    shown = [clip(plain(line), limits.LINE_CHARS) for line in lines[:_MOST_NAMED]]
    return shown + [f"and {len(lines) - _MOST_NAMED:,} more"] * (len(lines) > _MOST_NAMED)


def _hosts(judged: list[_Judged]) -> list[str]:
    return sorted({each.node.host for each in judged})


def _names(hosts: list[str]) -> str:
    *others, last = hosts[:_MOST_NAMED]
    if more := len(hosts[_MOST_NAMED:]):
        others, last = [*others, last], f"{more:,} more"
    return f"{', '.join(others)} and {last}" if others else last


def _speed(rate: float) -> str:
    return f"{size(rate)}/s"
