"""Reads a merged trace, by hand and with Perfetto's own trace processor."""

import csv
import json
import shutil
import subprocess

import pytest

from tests.support.cli import nvres

_QUERY = """
select process.name as name, count(*) as count from slice
join thread_track on slice.track_id = thread_track.id
join thread using (utid) join process using (upid) group by 1
union all select 'flows', count(*) from flow
union all select name, value from stats where value > 0 and severity != 'info'
"""


def profile(path, *flags):
    """`nvres profile --json`, which must succeed."""
    code, out, err = nvres("profile", "--json", "--output", str(path), *flags)
    assert code == 0, err
    return json.loads(out)


def events_by_process(path):
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    return {name: [e for e in events if e["pid"] == pid] for pid, name in names.items()}


def assert_perfetto_reads_all(path):
    """Each slice under its process, each flow, and no complaint."""
    if not (program := shutil.which("trace_processor_shell")):
        pytest.skip("needs Perfetto's trace_processor_shell on PATH")
    (query := path.with_name("query.sql")).write_text(_QUERY)
    text = subprocess.check_output([program, "-q", query, path], text=True)
    found = {row["name"]: int(row["count"]) for row in csv.DictReader(text.strip().splitlines())}
    processes = events_by_process(path)
    expected = {name: sum(e["ph"] in "Xi" for e in own) for name, own in processes.items()}
    flows = sum(e["ph"] == "f" for own in processes.values() for e in own)
    assert found == expected | {"flows": flows}
