"""`nvres logs`: ranks' output, from their hosts while the job runs and then from its journal."""

import time
from collections.abc import Sequence

import click

from nvres.wire.errors import NvresError
from nvres.wire.logs import ChooseLogs, ChosenLogs, ChosenRank
from nvres.wire.text import counted, name_ranks
from nvres_tui.client import Client, Refusal, Unreachable
from nvres_tui.commands import job_argument, rank_list
from nvres_tui.commands.runs import RunReader, find_run
from nvres_tui.logs import Line, RankLog, deaths_in, fetch
from nvres_tui.output import print_json, print_lines, print_note

_MOST_RANKS = 16
_LINES_EACH = 20
_BYTES_EACH = 32 * 1024
_MOST_PIECES = 256
"""In a row, since a rank may write faster than it can be read."""
_POLL_SECONDS = 0.5
_UNFINISHED_SECONDS = 5.0
_RECONNECT_SECONDS = 20.0
_ONLY_DEATHS = "only the last lines of ranks that died or were ended outlast a job"


@click.command()
@job_argument
@click.option(
    "--rank",
    "ranks",
    type=rank_list(_MOST_RANKS),
    metavar="RANKS",
    help="All that is kept of these ranks' output, such as 0-3,7, also from earlier processes.",
)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each line.")
def logs(job: str | None, ranks: tuple[int, ...] | None, follow: bool, as_json: bool) -> None:
    """Print ranks' output, also of one that died or on another host.

    Without --rank, it prints the last lines of a few ranks, the culprits among them. Once the
    job has ended, it prints those of the last culprit.
    """
    run, ranks = find_run(job), ranks or ()
    if run.live is None or run.live.is_over:
        _print_recorded(run, ranks, as_json)
        return
    with run.live.client() as client:
        requests = [ChooseLogs(run.live.summary.run, rank) for rank in ranks or [None]]
        answers = [client.ask(request, ChosenLogs) for request in requests]
        readers = [_Reader(each, as_json, ranks) for chosen in answers for each in chosen.ranks]
        for reader in readers:
            reader.catch_up(client, run.live.summary.run, is_last=not follow)
        if not (follow or any(reader.has_output for reader in readers)):
            raise NvresError(_why_nothing(readers))
        if not ranks:
            [chosen] = answers
            shown = name_ranks([each.rank for each in chosen.ranks], most_runs=8)
            of = f", of {counted(chosen.total, 'rank')}" if chosen.total > len(readers) else ""
            print_note(f"these are the last lines of {shown}{of}; --rank R has all that is kept")
        if follow:
            _follow(run, client, readers)
        _note_problems(readers)


class _Reader:
    """Prints one rank's lines."""

    def __init__(self, chosen: ChosenRank, as_json: bool, asked_for: Sequence[int]) -> None:
        is_whole, self._is_alone = bool(asked_for), len(asked_for) == 1
        self.rank, self.has_output, self.problem_told = chosen.rank, False, ""
        self.log = RankLog(chosen.initial_rank, None if is_whole else _BYTES_EACH)
        self._as_json, self._is_whole, self._is_first = as_json, is_whole, True
        self._unfinished_shown, self._printed_at = "", time.monotonic()

    def catch_up(self, client: Client, run: str, *, is_last: bool = False) -> None:
        lines: list[Line] = []
        for _ in range(_MOST_PIECES):
            lines += self.log.take(fetch(client, self.log.request(run)))
            if not self.log.has_more:
                break
        if is_last:
            lines += self.log.finish()
        if self._is_first and not self._is_whole:
            lines = lines[-_LINES_EACH:]
        self._is_first = False
        self.print(lines)

    def show_unfinished(self) -> None:
        """A prompt or a progress bar may never get its newline."""
        is_due = time.monotonic() - self._printed_at >= _UNFINISHED_SECONDS
        if is_due and (text := self.log.unfinished) not in ("", self._unfinished_shown):
            self.print([Line(text, self.log.host)])
            self._unfinished_shown = text

    def print(self, lines: Sequence[Line]) -> None:
        if lines and self._unfinished_shown:
            if lines[0].text == self._unfinished_shown:
                lines = lines[1:]
            self._unfinished_shown = ""
        for line in lines:
            self.has_output, self._printed_at = True, time.monotonic()
            if line.is_note:
                print_note(f"rank {self.rank} on {line.host}: {line.text}")
            elif self._as_json:
                ranks = {"rank": self.rank, "initial_rank": self.log.initial_rank}
                print_json({"schema": 1, **ranks, "host": line.host, "text": line.text})
            else:
                print_lines([line.text if self._is_alone else f"[rank {self.rank}] {line.text}"])


def _follow(run: RunReader, client: Client, readers: Sequence[_Reader]) -> None:
    assert run.live
    answered_at = time.monotonic()
    while not all(reader.log.is_over for reader in readers):
        _note_problems(readers)
        time.sleep(_POLL_SECONDS)
        try:
            for reader in readers:
                reader.catch_up(client, run.live.summary.run)
                reader.show_unfinished()
            answered_at = time.monotonic()
        except (Unreachable, Refusal):
            if run.has_ended():
                deaths = deaths_in(run.snapshot())
                for reader in readers:
                    reader.print(reader.log.take_last_lines(deaths))
                break
            if time.monotonic() - answered_at > _RECONNECT_SECONDS:
                raise
    for reader in readers:
        reader.print(reader.log.finish())
        reader.log.problem = ""
    print_note("the job has ended; what it wrote in its last moment may be missing here")


def _note_problems(readers: Sequence[_Reader]) -> None:
    if new := [each for each in readers if each.log.problem not in ("", each.problem_told)]:
        print_note(_why_nothing(new))
    for reader in readers:
        reader.problem_told = reader.log.problem


def _why_nothing(readers: Sequence[_Reader]) -> str:
    ranks: dict[str, list[int]] = {}
    for reader in readers:
        ranks.setdefault(reader.log.problem, []).append(reader.rank)
    return "; ".join(f"no output of {name_ranks(each)}: {why}" for why, each in ranks.items())


def _print_recorded(run: RunReader, ranks: Sequence[int], as_json: bool) -> None:
    if run.live and not run.live.may_restart:
        with run.live.client() as client:  # It refuses, unless the job shares its output.
            client.ask(ChooseLogs(run.live.summary.run), ChosenLogs)
    recorded = deaths_in(run.snapshot())
    deaths = [each for each in recorded if not ranks or each.rank in ranks]
    if not deaths:
        kept = f"only those of {name_ranks([e.rank for e in recorded])}" if recorded else "none"
        raise NvresError(f"{_ONLY_DEATHS}, and this run has {kept}; see the job's own output")
    *others, last = deaths
    for dead in deaths if ranks else [last]:
        chosen = ChosenRank(dead.initial_rank, dead.rank)
        reader = _Reader(chosen, as_json, ranks)
        reader.print(reader.log.take_last_lines({dead: recorded[dead]}))
    if others and not ranks:
        whose = name_ranks([each.rank for each in others])
        print_note(f"more last lines are kept, of {whose}; --rank R shows them")
    else:
        print_note(_ONLY_DEATHS)
