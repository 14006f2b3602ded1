"""`nvres explain FOLDER`, on the flight-recorder dumps of real hangs."""

import json
import os
import pickle
import random
import shutil
import struct
import tarfile

import pytest

from tests.support.dumps import dump_of
from tests.support.zygote import ROOT

NCCL_HANGS = ROOT.parent / "shared" / "flight-recorder"
"""From NVIDIA/nvidia-resiliency-ext, if a copy lies beside the checkout."""
CULPRITS = {"gpu_error_1st": [12, 14], "lock_gil_1st": [9, 14]}
GLOO_JOB = """
    import pickle, sys
    from pathlib import Path
    import torch, torch.distributed as dist
    from torch._C import _distributed_c10d as c10d
    from tests.support.jobs import idle, say
    from tests.support.waiting import until

    def dump(name):
        folder = Path(sys.argv[1], name)
        folder.mkdir(exist_ok=True)
        (folder / f"trace_{rank}").write_bytes(c10d._dump_fr_trace())

    def all_are_over():
        return all(entry["retired"] for entry in pickle.loads(c10d._dump_fr_trace())["entries"])

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for _ in range(3):
        dist.all_reduce(torch.ones(5))
    until(all_are_over)
    dump("healthy")
    if rank != 1:
        work = dist.all_reduce(torch.ones(7), async_op=True)
    dump("hung")
    Path(sys.argv[1], f"rank{rank}.json").write_bytes(c10d._dump_fr_trace_json())
    say(dumped=True)
    idle()
"""


def culprits(result):
    return [finding["ranks"] for finding in result.json["findings"]]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "dumps"
    folder.mkdir()
    for rank in range(4):
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump_of(rank), protocol=2))
    return folder


@pytest.fixture(params=CULPRITS)
def nccl_hang(request, tmp_path):
    archive = NCCL_HANGS / f"{request.param}.tar.xz"
    if not archive.exists():
        pytest.skip(f"there is no {archive}")
    with tarfile.open(archive) as packed:
        for member in filter(tarfile.TarInfo.isfile, packed):
            (tmp_path / member.name).parent.mkdir(exist_ok=True)
            (tmp_path / member.name).write_bytes(packed.extractfile(member).read())
    return tmp_path / request.param


def test_real_nccl_hangs_get_exactly_their_culprits(nvres, nccl_hang):
    result = nvres("explain", nccl_hang, "--json")
    assert (culprits(result), result.json["notes"]) == ([CULPRITS[nccl_hang.name]], [])
    named = ", ".join(map(str, CULPRITS[nccl_hang.name]))
    assert f"**Culprit:** ranks {named}\n" in nvres("explain", nccl_hang).out


@pytest.mark.parametrize("lost", range(16))
def test_a_lost_dump_of_a_real_hang_makes_no_innocent_rank_a_culprit(nvres, nccl_hang, lost):
    path = nccl_hang / f"_dump_{lost}"
    path.write_bytes(path.read_bytes()[:700]) if lost % 2 else path.unlink()
    result, guilty = nvres("explain", nccl_hang, "--json"), set(CULPRITS[nccl_hang.name])
    assert set() < set(*culprits(result)) <= guilty  # The lost rank may be one's only witness.
    (note,) = result.json["notes"]
    assert f"rank {lost}" in note and result.json["missing_ranks"] == [lost]


def test_real_gloo_dumps_as_pickles_and_as_json(nvres, start_job, tmp_path):
    from torch._C import _distributed_c10d as c10d

    if not hasattr(c10d, "_dump_fr_trace_json"):
        pytest.skip("this torch records nothing for gloo")
    (dumps := tmp_path / "dumps").mkdir()
    job = start_job(GLOO_JOB, ranks=3, args=[str(dumps)], env={"TORCH_FR_BUFFER_SIZE": "100"})
    job.until(lambda: len(job.said("dumped")) == 3)
    assert culprits(nvres("explain", dumps / "healthy", "--json")) == []
    assert "they show no hang" in nvres("explain", dumps / "healthy").out
    for hung in (dumps / "hung", dumps):
        (finding,) = nvres("explain", hung, "--json").json["findings"]
        assert (finding["kind"], finding["reason"], finding["ranks"]) == ("hang", "absent", [1])
        waiting = next(each for each in finding["collectives"] if each["ranks"] == [0, 2])
        assert (waiting["name"], waiting["sizes"]) == ("all_reduce", [[7]])


@pytest.mark.parametrize("name", ["{}", "job7_rank{:03}", "node{0}-{0}.pkl", "v1.2_{}.json"])
def test_a_dump_has_any_prefix_and_its_rank_at_the_end(nvres, tmp_path, name):
    for rank in range(4):
        dump = dump_of(rank)
        data = json.dumps(dump).encode() if name.endswith("json") else pickle.dumps(dump)
        (tmp_path / name.format(rank)).write_bytes(data)
    result = nvres("explain", tmp_path, "--json")
    assert (culprits(result), result.json["notes"]) == ([[1]], [])


def test_other_files_are_never_read(nvres, folder):
    for name in ("rank0.log", "slurm-2.out", "train.log.1", "stderr_3", "model_2.pt", "notes"):
        shutil.copy(folder / "trace_0", folder / name)  # If read, it would be a second dump.
    (folder / "step_5").mkdir()
    os.mkfifo(folder / "pipe_6")
    result = nvres("explain", folder, "--json")
    assert (culprits(result), result.json["notes"]) == ([[1]], [])


def test_nothing_in_a_pickle_is_run(nvres, folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / "trace_3").write_bytes(pickle.dumps(dump_of(3) | {"more": MakesAFolder()}))
    result = nvres("explain", folder, "--json")
    assert "only plain data is read" in result.json["notes"][0]
    assert culprits(result) == [[1]] and not (folder / "made").exists()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (pickle.dumps(dump_of(3))[:200], "truncated"),
        (json.dumps(dump_of(3)).encode()[:200], "truncated"),
        (pickle.dumps([1, 2]), "no dump"),
        (pickle.dumps({"entries": [{"state": 5}]}), "no dump"),
        (b"Pname\n.", "only plain data is read"),
        (b"\x80\x02}r" + struct.pack("<I", 2**28) + b".", "damaged"),
        (b'{"a":' * 100_000, "damaged"),
    ],
    ids=["empty", "cut", "cut JSON", "list", "wrong fields", "stored object", "index", "deep"],
)
def test_a_damaged_dump_is_said_and_the_rest_are_used(nvres, folder, data, words):
    (folder / "trace_3").write_bytes(data)
    result = nvres("explain", folder, "--json")
    (note,) = result.json["notes"]
    assert "rank 3" in note and "trace_3" in note and words in note
    assert (culprits(result), result.json["ranks"]) == ([[1]], [0, 1, 2])
    assert "rank 3 is left out" in nvres("explain", folder).out


def test_an_oversized_and_a_missing_dump_are_said(nvres, folder):
    os.truncate(folder / "trace_0", 10**9)
    (folder / "trace_3").unlink()
    result = nvres("explain", folder, "--json")
    too_large, missing = result.json["notes"]
    assert "trace_0 is too large" in too_large and "missing for rank 3" in missing
    assert (culprits(result), result.json["missing_ranks"]) == ([[1]], [0, 3])


def test_no_wrong_byte_ends_the_command(nvres, folder):
    whole, choose = (folder / "trace_3").read_bytes(), random.Random(0)
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[choose.randrange(len(whole))] = choose.randrange(256)
        (folder / "trace_3").write_bytes(damaged)
        assert nvres("explain", folder).code == 0


def test_a_folder_that_cannot_be_explained_says_why(nvres, folder, tmp_path):
    shutil.copy(folder / "trace_2", folder / "older_2")
    assert nvres("explain", folder).failed_with(2, "older_2 and trace_2", "both dumps of rank 2")
    (other := tmp_path / "other").mkdir()
    assert nvres("explain", other).failed_with(2, "holds no flight-recorder dump")
    (other / "trace_0").write_text("hello")
    assert nvres("explain", other, "--json").failed_with(2, "no dump in", "trace_0")
