"""The adapter and the checks, through NVIDIA's real bindings and a C double of the library."""

import msgspec
import pytest

from nvres.health.checks import check_all, check_gpu, check_nic, check_nvlink
from nvres.wire.telemetry import GpuReading, Health
from tests.support.fake_gpus import H100, LOST, MIB, OVERHEATED, RTX_4080
from tests.support.on_fake_gpus import break_cuda, evaluate, start_cuda, tune, uuid_of
from tests.support.zygote import search_path

HEALTHY = [Health("gpu", "pass"), Health("nvlink", "pass")]


def rank_on(host, slots, *in_use, **env):
    rank = host.process(**env)
    rank(start_cuda, slots, *in_use)
    return rank


def reading_of(rank):
    """As the collector would decode it."""
    reading = rank(evaluate, "HARDWARE.own_gpu().reading")
    return msgspec.msgpack.decode(msgspec.msgpack.encode(reading), type=GpuReading)


@pytest.mark.parametrize("old_driver", [False, True])
def test_every_field_is_read_and_throttling_is_evidence_but_no_failure(make_host, old_driver):
    host = make_host([H100 | {"recovery": None} if old_driver else H100], old_driver=old_driver)
    rank = rank_on(host, [0], 0)
    assert reading_of(rank) == GpuReading(
        uuid=uuid_of(0),
        name="NVIDIA H100 80GB HBM3",
        index=0,
        utilization=1.0,
        memory_used=19818 * MIB,
        memory_total=81559 * MIB,
        sm_clock_mhz=1980,
        max_sm_clock_mhz=1980,
        temperature_c=59,
        power_w=629.45,
        power_limit_w=700.0,
        throttle_reasons=(),
        uncorrected_ecc_errors=0,
        remapped_rows=0,
        remap_pending=False,
        remap_failed=False,
        pcie_width=16,
        max_pcie_width=16,
        nvlinks_up=18,
        nvlinks_expected=18,
        recovery_action=None if old_driver else "none",
    )
    host.set(0, **OVERHEATED)
    hot = reading_of(rank)
    assert (hot.sm_clock_mhz, hot.temperature_c) == (1110, 89)
    assert hot.throttle_reasons == ("thermal slowdown",)
    assert rank(check_all) == HEALTHY
    for bits, words in {0x1: (), 0xC: ("hardware slowdown", "power cap")}.items():
        host.set(0, throttle=bits)
        assert reading_of(rank).throttle_reasons == words
    assert not rank(evaluate, "'torch' in sys.modules")


def test_unsupported_forbidden_and_senseless_fields_are_unknown(make_host):
    odd = {"power_mw": "error 4", "memory_used": 2**64 - 1, "temperature": 2**32 - 1, "xids": None}
    rank = rank_on(make_host([RTX_4080 | odd]), [0], 0)
    gpu = reading_of(rank)
    assert gpu.sm_clock_mhz == 2805
    assert {gpu.power_w, gpu.memory_used, gpu.temperature_c, gpu.uncorrected_ecc_errors} == {None}
    assert {gpu.remapped_rows, gpu.remap_pending, gpu.nvlinks_up, gpu.nvlinks_expected} == {None}
    assert rank(check_all) == [Health("gpu", "pass")]
    assert rank(check_nvlink) == Health("nvlink", "unknown", "this GPU has no NVLink up")


def test_a_rank_reports_its_own_device_before_and_after_cuda_starts(make_host):
    host = make_host([H100, H100 | {"recovery": 1}, H100, H100])
    rank = host.process(CUDA_VISIBLE_DEVICES="3,1", LOCAL_RANK="1")
    assert rank(check_all) == [], "without a context, the host's GPUs are not its business"
    assert not rank(evaluate, "'pynvml' in sys.modules")
    bad = Health("gpu", "fail", "the driver asks for: reset", "hardware")
    assert (rank(check_gpu), rank(check_gpu, 0).status) == (bad, "pass")
    assert rank(check_gpu, 2) == Health("gpu", "unknown", "there is no CUDA device 2")
    rank(start_cuda, [3, 1], 0, 1)
    assert (reading_of(rank).uuid, reading_of(rank).index) == (uuid_of(1), 1)


def test_cuda_s_order_is_not_guessed_among_unlike_cards(make_host):
    rank = make_host([RTX_4080, H100]).process()
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in rank(check_gpu, 0).detail
    rank(start_cuda, [1, 0], 0)
    assert reading_of(rank).name == H100["name"]


def test_a_lost_gpu_fails_its_own_rank_and_no_other(make_host):
    host = make_host([H100, H100])
    owner = rank_on(host, [0, 1], 0)
    assert owner(check_all) == HEALTHY
    host.set(0, **LOST)
    owner(break_cuda, 999)
    lost = Health("gpu", "fail", "the GPU is lost", "hardware")
    assert owner(check_all)[0] == lost
    assert (reading_of(owner).uuid, reading_of(owner).temperature_c) == (uuid_of(0), None)
    assert rank_on(host, [0, 1], 1)(check_all) == HEALTHY
    assert host.process(LOCAL_RANK="0")(check_gpu) == lost


def test_xids_tell_a_program_s_error_from_bad_hardware(make_host):
    host = make_host([H100, H100])
    host.xid(0, 48)  # Before this process's time.
    rank = rank_on(host, [0, 1], 0)
    assert rank(check_all) == HEALTHY
    host.xid(1, 79)
    host.xid(0, 31)
    host.xid(0, 31)
    assert rank(check_gpu) == Health("gpu", "pass", "Xid 31 (illegal memory access)")
    host.xid(0, 79)
    assert rank(check_gpu) == Health("gpu", "fail", "Xid 79 (fell off the bus)", "hardware")
    assert reading_of(rank).xids == (31, 79)


def test_an_nvlink_that_goes_down_fails_without_ending_the_rank(make_host):
    host = make_host([H100 | {"nvlinks": "1110"}])
    rank = rank_on(host, [0], 0)
    assert rank(check_all) == HEALTHY
    host.set(0, nvlinks="1010")
    assert rank(check_nvlink) == Health("nvlink", "fail", "NVLink 1 went down, of 3")
    assert (reading_of(rank).nvlinks_up, reading_of(rank).nvlinks_expected) == (2, 3)


def test_a_mig_slice_has_its_own_memory_and_xids_and_its_card_s_clocks(make_host):
    hidden = dict.fromkeys(["utilization", "remapped_rows", "nvlinks"])
    host = make_host([H100 | hidden | {"memory_total": "error 4"}])
    name = f"{H100['name']} MIG 2g.20gb"
    host.set(8, uuid=uuid_of(8, "MIG"), parent=0, instance=3, name=name)
    host.set(8, memory_total=20096 * MIB, memory_used=900 * MIB)
    rank = host.process(CUDA_VISIBLE_DEVICES=uuid_of(8, "MIG"), LOCAL_RANK="5")
    assert rank(check_gpu) == Health("gpu", "pass")
    rank(start_cuda, [8], 0)
    gpu = reading_of(rank)
    assert (gpu.uuid, gpu.name, gpu.index) == (uuid_of(8, "MIG"), name, 0)
    assert (gpu.memory_total, gpu.sm_clock_mhz, gpu.utilization) == (20096 * MIB, 1980, None)
    host.xid(0, 48, instance=1)
    host.set(0, ecc_errors=1)
    assert rank(check_all) == [Health("gpu", "pass")]
    host.xid(0, 48, instance=3)
    assert rank(check_gpu).broken == "hardware"


def test_a_call_that_hangs_is_unknown_and_leaves_one_thread(make_host):
    host = make_host([H100])
    rank = rank_on(host, [0], 0)
    assert rank(check_all) == HEALTHY
    host.set(0, power_mw="hang")
    rank(tune, "nvres.health.hardware", "DEADLINE_SECONDS", 0.5)
    silent = [Health(check, "unknown", "NVML does not answer") for check in ("gpu", "nvlink")]
    assert rank(check_all) == silent
    rank(tune, "nvres.health.hardware", "DEADLINE_SECONDS", 1000)
    assert [rank(check_all) for _ in range(5)] == [silent] * 5
    assert reading_of(rank) == GpuReading(uuid_of(0), H100["name"], 0)
    assert rank(evaluate, "[t.name for t in threading.enumerate()].count('nvres-NVML')") == 1
    host.set(0, power_mw=1000)
    rank(evaluate, "[t.join() for t in threading.enumerate() if t.name == 'nvres-NVML']")
    assert rank(check_all) == HEALTHY


def test_a_library_that_cannot_start_is_unknown_until_it_can(make_host):
    host = make_host([H100])
    rank = rank_on(host, [0], 0)
    for code, words in {9: "is not loaded", 18: "different versions", 4: "Permissions"}.items():
        host.set("host", start=f"error {code}")
        [result] = rank(check_all)
        assert (result.status, result.broken) == ("unknown", None)
        assert words in result.detail
    host.set("host", start="yes")
    assert rank(check_all) == HEALTHY


@pytest.mark.usefixtures("no_driver")
def test_a_missing_library_is_unknown(make_host):
    rank = rank_on(make_host([H100]), [0], 0, FAKE_NVML="")
    assert rank(check_all) == [Health("gpu", "unknown", "libnvidia-ml.so.1 was not found")]


def test_only_a_used_port_beside_the_gpu_can_fail_and_it_never_ends_the_rank(make_host):
    host = make_host([H100, H100])
    for adapter, gpu in {"mlx5_0": 0, "mlx5_1": 1, "idle": 0}.items():
        host.add_port(adapter, beside_gpu=gpu)
    host.add_port("unplugged", beside_gpu=0, state="1: DOWN")
    near, far = rank_on(host, [0, 1], 0), rank_on(host, [0, 1], 1)
    assert near(check_all) == far(check_all) == [*HEALTHY, Health("nic", "pass")]
    for adapter in ("mlx5_0", "mlx5_1"):
        host.set_port(adapter, port_xmit_data=2 * 10**12)
    host.set_port("idle", state="1: DOWN")
    assert near(check_nic) == Health("nic", "pass")
    host.set_port("mlx5_0", state="1: DOWN", link_downed=4)
    assert near(check_all)[-1] == Health("nic", "fail", "mlx5_0:1 is down")
    assert (far(check_nic).status, far(check_nic, 0).status) == ("pass", "fail")
    host.set_port("mlx5_0", state="4: ACTIVE", link_downed="N/A (no PMA)")
    assert near(check_nic) == Health("nic", "fail", "mlx5_0:1 went down and came back")


def test_a_name_that_is_no_text_costs_only_the_name(make_host):
    """As driver 555 gives under WSL."""
    host = make_host([H100])
    (host.folder / "0/name").write_bytes(b"\xf8\x95\xa0")
    rank = host.process()
    assert rank(check_gpu) == Health("gpu", "pass")
    rank(start_cuda, [0], 0)
    assert rank(check_all) == HEALTHY
    assert (reading_of(rank).name, reading_of(rank).temperature_c) == (None, 59)


def test_bindings_that_do_not_fit_are_unknown_and_end_no_rank(make_host, tmp_path):
    (tmp_path / "pynvml.py").write_text("")
    rank = make_host([H100]).process(PYTHONPATH=f"{tmp_path}:{search_path()}")
    early = rank(check_gpu)
    rank(start_cuda, [0], 0)
    for result in (early, *rank(check_all)):
        assert (result.check, result.status, result.broken) == ("gpu", "unknown", None)
        assert "nvidia-ml-py" in result.detail
