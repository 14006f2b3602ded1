import pytest
from msgspec.structs import replace

from nvres.health.gpu_record import GpuRecord, GpuSample
from nvres.health.hardware import choose_own_index
from nvres.health.infiniband import REMEMBER_SECONDS, NicRecord, Port, is_allowed
from nvres.health.nvml import Card, visible_devices
from nvres.wire.telemetry import GpuReading, Health

WELL = GpuReading(
    "GPU-a", temperature_c=50, uncorrected_ecc_errors=0, remap_failed=False, recovery_action="none"
)


def judged(*changes):
    record = GpuRecord()
    for change in changes:
        record.add(GpuSample(replace(WELL, **change)))
    return record


@pytest.mark.parametrize(
    ("changes", "status", "broken"),
    [
        ([{}, {"uncorrected_ecc_errors": 1}], "fail", "hardware"),
        ([{"uncorrected_ecc_errors": 3}] * 2, "pass", None),
        ([{"uncorrected_ecc_errors": None}, {"uncorrected_ecc_errors": 3}], "pass", None),
        ([{}, {"uncorrected_ecc_errors": 1, "xids": (94,)}], "pass", None),
        ([{}, {"uncorrected_ecc_errors": 1, "xids": (94, 95)}], "fail", "hardware"),
        ([{}, {"remap_failed": True}], "fail", "hardware"),
        ([{"remap_failed": True}], "fail", None),
        ([{"remap_pending": True}], "pass", None),
        ([{"recovery_action": "reboot"}], "fail", "hardware"),
        ([{"recovery_action": "drain and reset"}], "fail", None),
        ([{"recovery_action": "recovery action 12"}], "fail", None),
        ([{"xids": (74,)}], "pass", None),
        ([{"xids": (74,), "recovery_action": None}], "unknown", None),
        ([{"xids": (74,), "recovery_action": "reset"}], "fail", "hardware"),
        ([{"xids": (109,)}], "pass", None),
        ([{"xids": (109,), "recovery_action": None}], "unknown", None),
        ([{"xids": (109,)}, {"recovery_action": "reset"}], "fail", "hardware"),
        ([{"xids": (13, 43, 45, 63, 999)}], "pass", None),
        ([{"temperature_c": None}], "unknown", None),
    ],
)
def test_gpu_verdicts(changes, status, broken):
    verdict = judged(*changes).gpu
    assert (verdict.status, verdict.broken) == (status, broken)


def test_bad_hardware_stays_bad_with_its_first_cause():
    record = judged({"xids": (48,)}, {"xids": tuple(range(200, 240))})
    assert len(record.reading.xids) == 16
    record.mark_unreadable("NVML does not answer")
    assert record.gpu == Health("gpu", "fail", "Xid 48 (double-bit ECC error)", "hardware")


def test_a_link_that_stops_answering_is_not_down():
    record = GpuRecord()
    record.add(GpuSample(WELL, {0: True, 1: True}))
    record.add(GpuSample(WELL, {0: True}))
    assert record.nvlink.status == "unknown"


IDLE = Port("mlx5_0:1", active=True, bytes_sent=0, times_down=7, link_errors=2)
BUSY = {"bytes_sent": 2**30}


def ports_judged(*changes, later=0):
    record = NicRecord()
    for change in changes:
        record.add([] if change is None else [Port(**vars(IDLE) | change)], now=0)
    verdict = record.judge((), now=later)
    return verdict and (verdict.status, verdict.detail, verdict.broken)


def test_port_verdicts():
    passed, flap = ("pass", "", None), BUSY | {"times_down": 8}
    assert ports_judged({"active": False}, {"active": False}) is None
    assert ports_judged({"active": False}, {}, BUSY) == passed
    assert ports_judged({}, {"active": False, "bytes_sent": 5000}) == passed
    assert ports_judged({}, BUSY, BUSY | {"times_down": 0}) == passed, "counters can be reset"
    assert ports_judged({}, BUSY, None) == ("fail", "mlx5_0:1 is down", None)
    assert ports_judged({}, flap, flap) == ("fail", "mlx5_0:1 went down and came back", None)
    assert ports_judged({}, flap, later=REMEMBER_SECONDS) == passed
    assert ports_judged({}, BUSY | {"link_errors": 3}) == ("fail", "mlx5_0:1 has link errors", None)
    assert ports_judged({}, BUSY | {"active": None})[0] == "unknown"
    uncounted = {"bytes_sent": None}
    assert ports_judged(uncounted, uncounted | {"active": False})[0] == "unknown"


@pytest.mark.parametrize(
    ("environment", "allowed"),
    [
        ({}, ["mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]),
        ({"NCCL_IB_DISABLE": "1"}, []),
        ({"NCCL_IB_HCA": "mlx5_1"}, ["mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]),
        ({"NCCL_IB_HCA": "=mlx5_1"}, ["mlx5_1:1", "mlx5_1:2"]),
        ({"NCCL_IB_HCA": "=mlx5_1:2,mlx5_10"}, ["mlx5_1:2", "mlx5_10:1"]),
        ({"NCCL_IB_HCA": "^=mlx5_1"}, ["mlx5_10:1"]),
    ],
)
def test_nccl_s_choice_of_ports_is_followed(environment, allowed):
    names = ["mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]
    assert [name for name in names if is_allowed(Port(name, True), environment)] == allowed


@pytest.mark.parametrize(
    ("in_use", "local", "own"),
    [([], 0, None), ([0], 3, 0), ([0, 3], 3, 3), ([0, 3], 0, 0), ([0, 5], None, 5), ([2, 3], 1, 2)],
)
def test_own_device(in_use, local, own):
    assert choose_own_index(in_use, local) == own


@pytest.mark.parametrize(
    ("listed", "devices"),
    [
        (None, ["GPU-aa", "GPU-ab", 2]),
        ("", []),
        ("-1", []),
        ("1, 0", ["GPU-ab", "GPU-aa"]),
        ("2,0,7,1", [2, "GPU-aa"]),
        ("GPU-ab,GPU-a", ["GPU-ab"]),
        ("MIG-GPU-aa/1/0", ["MIG-GPU-aa/1/0"]),
    ],
)
def test_visible_devices(listed, devices):
    cards = [Card(0, "GPU-aa"), Card(1, "GPU-ab"), Card(2)]
    environment = {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}
    assert visible_devices(cards, environment) == devices
