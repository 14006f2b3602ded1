"""What real ranks notice of their numbers, and what the detectors make of it."""

import pytest

from tests.support.numbers_job import FAULT, SCRIPT, findings, source_of

DIVERGED = {
    "bypass": ("bypass", (), "model.module.loss(batch()).backward()"),
    "bypass_compiled": ("bypass", (), "compiled(batch()).sum().backward()"),
    "endless_no_sync": ("no_sync", (), "with model.no_sync():"),
    "lone_load": ("loaded", (0,), "model.module.load_state_dict("),
    "late_load": ("loaded", (2,), "model.module.body[0].load_state_dict("),
    "skipped_step": ("skipped_step", (1,), "optimizer.step()"),
    "lone_stepper": ("skipped_step", (0,), "optimizer.step()"),
    "other_rate": ("learning_rate", (2,), None),
    "lone_clip": ("gradients", (1,), "nn.utils.clip_grad_norm_("),
    "flipped_bit": ("changed", (2,), None),
    "changed_shard": ("changed", (), None),
}
BAD = {
    "bad_input": ("input", (1,), "outputs = model(inputs)"),
    "bad_loss": ("loss", (1,), "/ count).backward()"),
    "bad_gradient": ("gradient", (1,), "loss.backward()"),
    "bad_last_step": ("loss", (1,), ".backward()"),
    "bad_weight": ("weights", (1,), ".backward()"),
    "bad_everywhere": ("loss", (), ".backward()"),
    "bad_after_a_skip": ("loss", (1,), ".backward()"),
    "bad_without_ddp": ("gradient", (1,), ".backward()"),
    "bad_under_fsdp": ("loss", (1,), ".backward()"),
    "bad_first_stage": ("loss", (), ".backward("),
    "bad_row": ("weights", (), ".backward()"),
}
HEALTHY = (
    "accumulation_and_lone_evaluation",
    "scaler_overflows",
    "noticed_nan",
    "own_state",
    "own_models",
    "two_groups",
    "local_sgd_by_hand",
    "post_local_sgd",
    "zero",
    "uneven_join",
    "sharpness_aware",
    "hybrid_sharding",
    "model_is_freed",
)


def run(start_job, cases):
    job = start_job(SCRIPT, args=list(cases))
    assert job.wait(240) == [0] * 4
    assert " is off on torch" not in job.output
    return {case: findings(job, case) for case in cases}


@pytest.mark.parametrize(("kind", "cases"), [("diverged", DIVERGED), ("bad_numbers", BAD)])
def test_each_fault_has_its_cause_culprit_and_line(start_job, kind, cases):
    found = run(start_job, cases)
    told = {case: [(e.kind, e.reason, e.ranks) for e in each] for case, each in found.items()}
    assert told == {case: [(kind, reason, ranks)] for case, (reason, ranks, _) in cases.items()}
    for case, [finding] in found.items():
        print(finding.summary, finding.advice, finding.evidence, sep="\n  ")
        line, source = cases[case][2], source_of(finding)
        assert line in source if line else source is None, case
        if kind == "bad_numbers" and case != "bad_after_a_skip":  # A skipped update is no step.
            assert f" at step {FAULT} " in finding.summary, case


def test_healthy_jobs_have_no_finding(start_job):
    assert run(start_job, HEALTHY) == {case: [] for case in HEALTHY}
