"""`nvres report FILE.csv`: the scorer's verdict on recorded timings."""

from pathlib import Path

from nvres.wire.text import counted
from nvres_collector.analysis import Scores, score_recording
from nvres_collector.timings_csv import read_timings
from nvres_tui.commands import output, wording
from nvres_tui.commands.output import duration, percent

_MOST_ROWS = 16


def print_file_report(name: str, as_json: bool) -> None:
    scores = score_recording(read_timings(Path(name)))
    if as_json:
        output.print_json(_fields(name, scores))
    else:
        output.print_lines(_lines(name, scores))


def _fields(name: str, scores: Scores) -> dict[str, object]:
    """A public format: add fields, never change them."""
    return {
        "schema": 1,
        "file": name,
        "ranks": [
            {
                "rank": rank,
                "score": each.score,
                "group": each.group,
                "slowest_section": each.slowest_section,
                "wait_share": each.wait_share,
                "why": each.why_unscored,
            }
            for rank, each in sorted(scores.ranks.items())
        ],
        "findings": scores.findings,
        "restarts": [],
        "step_seconds": scores.step_seconds,
        "bad_samples": scores.bad_samples,
        "notes": scores.notes,
    }


def _lines(name: str, scores: Scores) -> list[str]:
    ranks = scores.ranks.items()
    facts = (
        counted(len(ranks), "rank"),
        scores.step_seconds and f"{duration(scores.step_seconds)} a step",
        scores.bad_samples and f"{counted(scores.bad_samples, 'bad sample')} left out",
    )
    lines = [f"{name}: {', '.join(str(fact) for fact in facts if fact)}", ""]
    scored = sorted((each.score, rank) for rank, each in ranks if each.score is not None)
    found = [line for finding in scores.findings for line in wording.finding_lines(finding)]
    lines += wording.findings_part(found, len(scored), scores.notes)
    rows = [
        (rank, each.group, f"{score:.2f}", each.slowest_section, percent(each.wait_share))
        for score, rank in scored[:_MOST_ROWS]
        for each in [scores.ranks[rank]]
    ]
    if rows:
        lines += ["", *output.table(("RANK", "GROUP", "SCORE", "SLOWEST", "WAIT"), rows)]
    if len(scored) > len(rows):
        lines.append(f"These are the lowest of {len(scored)} scores; --json has all.")
    return lines
