import csv
import gzip
import io
import math
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nvres.wire.errors import UsageError
from nvres.wire.telemetry import Step, Timings
from nvres.wire.text import plain
from nvres_collector.analysis.scorer import score_recording
from nvres_collector.timings_csv import MOST_BYTES, CsvRow, read_timings, rows_of, write_timings

HEADER = "step,rank,section,seconds\n"
CLEAN = "step,rank,section,seconds,group,kind\n7,0,café,0.25,a,work\n7,40,sync,1.125,b,wait\n"
ROWS = [CsvRow(7, 0, "café", 0.25, "a", "work"), CsvRow(7, 40, "sync", 1.125, "b", "wait")]
reuses_its_file = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "timings.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_timings(path))

    return read


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows code page": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("0.25", '"0,25"').replace("1.125", '"1,125"'),
    "letter case": CLEAN.replace("step,rank", "Step,RANK").replace("wait", "Wait"),
    "invisible and wide characters": CLEAN.replace("wait", "\uff57ait\u200b"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "a title": 'sep=,\nTimings of "run 7, by step\n\n' + CLEAN,
    "pasted": f"```csv\n{CLEAN}# the end\n```\n",
    "joined files": CLEAN.replace("work\n", "work\n" + CLEAN.split("\n")[0] + "\n"),
    "floats for integers": CLEAN.replace("7,", "7.0,"),
    "other columns and order": "kind,,seconds,host,Section,group,rank,step\n"
    "wait,0,1.125,n1,sync,b,40,7\nwork,1,2.5e-1,n0,café,a,0,7",
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_read_the_same(read, form):
    assert list(rows_of(read(SAVED[form]))) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_the_encoding_of_a_tiny_file_is_never_mistaken(read, encoding):
    for name in ("é", "Größe", "µs", "±÷", "“x”…", "€€", "ÉÉÉÉ", "½", "coding: cp1252 ñ"):
        [row] = rows_of(read(f"{HEADER}1,0,{name},1\n".encode(encoding)))
        assert row.section == name


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        (b"PK\3\4\0", "not text"),
        (gzip.compress(CLEAN.encode(), mtime=0), "not text"),
        (CLEAN.encode("utf-16")[:-1], "not text"),
        ((HEADER + "1,0,前、,1\n").encode("shift_jis"), "not text in a known encoding"),
        ("1,0,a,0.5\n", "line 1: no header"),
        ("title\nstep,rank,section,ms\n", "line 2: the header lacks seconds"),
        ("step,rank,section,seconds,Seconds\n", "line 1: two columns are called seconds"),
        (HEADER, "line 1: no timings"),
        (HEADER + "1,0,a,0,5\n", "line 2: 5 cells, but the header has 4; is a decimal comma"),
        (HEADER + "\n1,0,a\n", "line 3: 3 cells"),
        (HEADER + "1,0,a,5 ms\n", 'line 2: seconds "5 ms" is not a number'),
        (HEADER + "1,0,a,1_0\n", "is not a number"),
        (HEADER + '1,0,a,"1,234"\n', 'line 2: seconds "1,234" may have a decimal or a thousands'),
        ("step;rank;section;seconds\n1;0;a;1.234\n", "may have a decimal or a thousands"),
        (HEADER + '1,0,a,0.5\n2,0,a,"0,5"\n', "and line 2 use different decimal marks"),
        (HEADER + "1.000,0,a,1\n", 'line 2: step "1.000" can be read two ways'),
        (HEADER + "1,-1,a,1\n", 'line 2: rank "-1" is not a whole number'),
        (HEADER + "9" * 5000 + ",0,a,1\n", "is not a whole number"),
        (HEADER + "1,0,,1\n", "line 2: the section is empty"),
        (HEADER + '1,0,"a,1\n2,0,a,1\n3,0,a",1\n', "line 2: a quotation mark is opened"),
        (
            HEADER + "1,0,a,1\n2,0,a,1\n1,0,a,2\n",
            'line 4: step 1, rank 0, section "a" is also on line 2',
        ),
        (HEADER + "".join(f"{n},0,s{n},1\n" for n in range(65)), "line 66:"),
        (HEADER + "1,0,Forward,1\n1,0,forward,2\n", '"Forward" (or "forward") is also on line 2'),
        (CLEAN + "8,0,Sync,1,a,work\n", '"sync" (or "Sync") is work here and wait on line 3'),
        (CLEAN + "8,1,sync,1,A\u200b,wait\n", 'and "a" differ only in case'),
        (CLEAN + "8,0,sync,1,a,work\n", "is work here and wait on line 3"),
        (CLEAN + "8,0,sync,1,b,wait\n", 'line 4: rank 0 is in group "b" here and "a" on line 2'),
        (CLEAN + "8,0,x,1,a,\x1b[2J\n", 'kind "?[2J" is not work, input or wait'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_line_and_cause(read, content, words):
    with pytest.raises(UsageError, match=r"timings\.csv") as refused:
        read(content)
    assert words in str(refused.value) and "\n" not in str(refused.value)


@pytest.mark.parametrize(
    "other", ["cafe\u0301 1", "café\xa01", "café  1", "café 1\u200b", "café \uff11", "' café 1"]
)
def test_names_that_look_alike_are_one(read, other):
    lines = ["step,rank,section,seconds,group", "0,0,café 1,1,café 1"]
    lines += [f"0,1,{other},1,{other}", f"1,01,{other.upper()},1,café 1"]
    rows = list(rows_of(read("\n".join(lines))))
    assert [(row.rank, row.section, row.group) for row in rows] == [
        (rank, "café 1", "café 1") for rank in (0, 1, 1)
    ]


def test_a_missing_or_endless_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        read_timings(tmp_path / "absent.csv")
    with (tmp_path / "huge.csv").open("wb") as huge:
        huge.truncate(MOST_BYTES + 1)
    with pytest.raises(UsageError, match="limit of 64 MiB"):
        read_timings(tmp_path / "huge.csv")


def test_missing_and_impossible_times_are_bad_samples(read):
    times = ["", "NaN", "#DIV/0!", "-1", "0", "inf", "1"]
    batches = read(HEADER + "".join(f"{n},0,a,{time}\n" for n, time in enumerate(times)))
    assert score_recording(batches).bad_samples == 6


def test_without_a_kind_column_collectives_are_known_by_name(read):
    kinds = {"forward": "work", "grads-All_Reduce": "wait", "fwd-recv": "wait", "data_wait": "work"}
    rows = rows_of(read(HEADER + "".join(f"0,0,{name},1\n" for name in kinds)))
    assert {row.section: row.kind for row in rows} == kinds


def test_an_export_counts_steps_on_through_restarts_and_prefers_gpu_time():
    layout = (("a", "work"), ("b", "wait"))
    batches = [
        (0, 3, Timings(layout, (Step(0, (1.0, None), 2.0), Step(1, (2.0, 0.5), 3.0)))),
        (1, 3, Timings(layout, (Step(0, (0.1, 0.2), 4.0, gpu_seconds=(3.0, None)),), "g")),
    ]
    assert [(row.step, row.section, row.seconds) for row in rows_of(batches)] == [
        (0, "a", 1.0),
        (1, "a", 2.0),
        (1, "b", 0.5),
        (2, "a", 3.0),
        (2, "b", 0.2),
    ]


def as_written(name):
    return re.sub(r"\s(?=\s*$)", "_", plain(name))


NAMES = st.text("=+-@'\" \t\r\n,;#aé1", min_size=1, max_size=6) | st.text(min_size=1, max_size=128)


@reuses_its_file
@given(NAMES, st.none() | NAMES, st.lists(st.floats(0, 1e6), min_size=1, max_size=4))
def test_what_is_written_reads_back_and_holds_no_formula(read, section, group, times):
    rows = [CsvRow(2 * n, 5, section, time, group, "input") for n, time in enumerate(times)]
    write_timings(rows, stream := io.StringIO())
    names = {"section": as_written(section), "group": group and as_written(group)}
    assert list(rows_of(read(stream.getvalue()))) == [row._replace(**names) for row in rows]
    for cells in csv.reader(io.StringIO(stream.getvalue())):
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


PIECES = st.sampled_from([*',;\t"\n\r.-e 01a\0\ufeff', "nan", "1,000", "\xa0", "٣", "²", "wait"])


@reuses_its_file
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 3), PIECES), max_size=4))
def test_a_damaged_file_is_scored_or_refused_in_one_line(read, damage):
    text = CLEAN
    for place, cut, piece in damage:
        text = text[:place] + piece + text[place + cut :]
    try:
        scores = score_recording(read(text))
    except UsageError as error:
        assert str(error) == plain(str(error))
    else:
        assert scores.ranks and math.isfinite(scores.step_seconds or 0)
