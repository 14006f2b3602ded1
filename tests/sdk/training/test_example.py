import re

from tests.support.zygote import ROOT


def test_the_language_model_learns_through_a_fault(start_job):
    flags = ["--steps=30", "--width=32", "--layers=1", "--fail-every=20"]
    job = start_job(ROOT / "examples" / "language_model.py", ranks=2, args=flags)
    assert job.wait() == [0, 0]
    assert re.search(r"generation 1 starts at step (19|20) \((memory|peer)\)", job.output)
    first, last = map(float, re.findall(r"([\d.]+) bits per byte", job.output))
    assert last < first - 1
