import time
from collections.abc import Iterator
from contextlib import suppress

import click
from msgspec.structs import asdict

from nvres.wire.errors import NvresError
from nvres.wire.operator import Events, GetEvents
from nvres.wire.text import counted
from nvres.wire.views import Event
from nvres_tui.client import Client, Refusal, Unreachable
from nvres_tui.commands import options, output
from nvres_tui.commands.runs import Run, find_run

_POLL_SECONDS = 0.25
_REVIVAL_SECONDS = 20.0


@click.command()
@options.job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--details", is_flag=True, help="Add tracebacks and evidence.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each event.")
def events(job: str | None, follow: bool, details: bool, as_json: bool) -> None:
    """Print a job's timeline."""
    for event in _timeline(find_run(job), follow):
        if as_json:
            output.print_json({"schema": 1, **asdict(event)})
            continue
        line = f"{output.moment(event.time)}  gen {event.generation}  {event.kind:8} {event.text}"
        output.print_lines(
            [line, *(output.indented(event.detail) if details and event.detail else ())]
        )


def _timeline(run: Run, follow: bool) -> Iterator[Event]:
    """The journal has all events, and the collector has the newest."""
    last = 0
    for event in _recorded(run, last):
        last, follow = event.number, follow and not _is_the_end(event)
        yield event
    if run.live is None:
        return
    heard = time.monotonic()
    with Client(run.live.address) as client:
        while True:
            try:
                news = client.ask(GetEvents(run.live.summary.run, last), Events).events
                heard, is_last = time.monotonic(), not follow or any(map(_is_the_end, news))
            except (Unreachable, Refusal):
                is_last, news = run.has_ended(), tuple(_recorded(run, last))
                if not (is_last or (follow and time.monotonic() - heard < _REVIVAL_SECONDS)):
                    raise
            if news and news[0].number > last + 1:
                missed = counted(news[0].number - last - 1, "earlier event")
                output.print_note(
                    f"{missed} can be read only in the journal on the collector's host"
                )
            yield from news
            last = news[-1].number if news else last
            if is_last:
                return
            time.sleep(_POLL_SECONDS)


def _recorded(run: Run, after: int) -> Iterator[Event]:
    """While the collector answers, a journal that can't be read is no reason to fail."""
    with suppress(*([NvresError] if run.live else [])), run.journal() as journal:
        yield from journal.events(after)


def _is_the_end(event: Event) -> bool:
    """A job counts as failed while it is still stopping, before this event gives the cause."""
    return event.kind == "job" and event.text.startswith(("finished", "failed"))
