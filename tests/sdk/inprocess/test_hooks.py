import pickle
import threading
from dataclasses import FrozenInstanceError, fields, replace
from datetime import timedelta

import pytest

from nvres import inprocess
from nvres.inprocess import Compose, FrozenState, State, exception, health_check
from nvres.inprocess.compose import call_hook, leaves
from nvres.inprocess.finalize import ThreadedFinalize
from nvres.inprocess.health_check import FaultCounter, FaultCounterExceeded, HealthCheck
from nvres.inprocess.initialize import Initialize, RetryController
from nvres.wire.telemetry import Health

STATE = FrozenState(rank=1, world_size=4, active_rank=1, active_world_size=2)


def test_a_frozen_state_is_the_same_but_read_only_and_copies_no_exception():
    error = ValueError(threading.Lock())
    frozen = State(rank=2, world_size=4, fn_exception=error).freeze()
    assert (frozen.initial_rank, frozen.initial_world_size) == (2, 4)
    assert frozen.fn_exception is error
    assert [(f.name, f.default) for f in fields(State)] == [
        (f.name, f.default) for f in fields(FrozenState)
    ]
    with pytest.raises(FrozenInstanceError):
        frozen.rank = 0


def test_compose_runs_the_last_first_and_nests():
    a, b, c = (lambda text, letter=letter: text + letter for letter in "abc")
    assert Compose(a, Compose(b, c))("") == "cba"
    assert leaves(Compose(Compose(a, b), Compose(), c)) == [c, b, a]
    assert leaves(None) == []


@pytest.mark.filterwarnings("error")
def test_compose_takes_any_arguments_and_spreads_tuples():
    ran = []
    assert Compose(lambda: ran.append("a"), lambda: ran.append("b"))() is None
    assert ran == ["b", "a"]
    assert Compose(lambda n: n + 1, lambda: 1)() == 2
    assert Compose(lambda a, b: a - b, lambda a, b, c: (c, a + b))(1, 2, 10) == 7
    assert Compose(lambda a, b: (b, a), Compose(divmod))(7, 2) == (1, 3)
    assert Compose(abs, lambda a, *, self: a - self)(1, self=4) == 3
    assert Compose(lambda: "none", lambda a: ())(1) == "none"
    assert Compose(lambda nothing: None)(None) is None
    assert Compose(len, lambda text: tuple(text))("abc") == 3
    assert Compose(lambda whole: whole[0])((5, 6)) == 5


@pytest.mark.parametrize("given", [(0,), (1, 2), (STATE,)])
def test_a_part_that_drops_its_value_draws_a_warning_and_the_value_goes_on(given):
    def forgetful(*_):
        pass

    with pytest.warns(UserWarning, match="forgetful returned None") as caught:
        assert Compose(lambda *values: list(values), forgetful)(*given) == list(given)
    assert [each.filename for each in caught] == [__file__]


def test_compose_is_an_instance_of_what_its_parts_share():
    class Mine(HealthCheck):
        def __call__(self, state):
            return state

    checks = Compose(Mine(), Compose(FaultCounter(), FaultCounter()))
    assert isinstance(checks, HealthCheck) and isinstance(checks, Compose)
    assert not isinstance(checks, Initialize | Mine | FaultCounter)
    assert not isinstance(Compose(Mine(), RetryController()), HealthCheck)
    copied = pickle.loads(pickle.dumps(Compose(FaultCounter(3))))
    assert leaves(copied)[0].max_rank_faults == 3


def test_both_signatures_mix():
    seen, faulty = [], replace(STATE, fn_exception=ValueError())

    def older(state, train_ex=None):
        seen.append(train_ex)
        return replace(state, iteration=state.iteration + 1), train_ex

    hook = Compose(older, lambda state, own="own": seen.append(own), lambda state: state, older)
    assert call_hook(hook, faulty).iteration == 2
    assert seen == [faulty.fn_exception, "own", faulty.fn_exception]
    with pytest.warns(UserWarning, match="<lambda> returned None"):
        assert hook(STATE, None) == (replace(STATE, iteration=2), None)
    assert call_hook(lambda state: True, STATE) is STATE


@pytest.mark.parametrize(
    ("limit", "highest"), [("min_world_size", 4), ("min_active_world_size", 2)]
)
def test_retry_controller_stops_a_world_that_is_too_small(limit, highest):
    assert RetryController(**{limit: highest})(STATE) is STATE
    with pytest.raises(exception.RestartAbort, match=f"{limit}={highest + 1}"):
        RetryController(**{limit: highest + 1})(STATE)


def test_retry_controller_counts_runs():
    controller = RetryController(max_iterations=2)
    controller(replace(STATE, iteration=1))
    with pytest.raises(exception.JobAbort, match="max_iterations=2"):
        controller(replace(STATE, iteration=2))


def test_fault_counter_counts_only_this_ranks_faults():
    counter, faulty = FaultCounter(max_rank_faults=1), replace(STATE, fn_exception=ValueError())
    for state in (STATE, faulty, STATE, STATE):
        assert counter(state) is state
    with pytest.raises(FaultCounterExceeded, match="max_rank_faults=1"):
        counter(faulty)


@pytest.mark.parametrize(
    ("hook", "function", "argument"),
    [
        (health_check.CudaHealthCheck(timedelta(seconds=7)), "check_cuda", 7),
        (health_check.ChainedGPUHealthCheck(), "check_gpu", None),
        (health_check.ChainedNVLHealthCheck(1), "check_nvlink", 1),
        (health_check.ChainedNicHealthCheck(device_index=0), "check_nic", 0),
    ],
)
def test_hardware_checks_report_every_result_and_raise_only_on_failure(
    hook, function, argument, monkeypatch
):
    results = [Health("device", status, "Xid 79") for status in ("pass", "unknown", "fail")]
    reported = []
    monkeypatch.setattr(health_check.get_runtime().reports, "health", reported.append)
    monkeypatch.setattr(
        health_check.checks, function, lambda x: {argument: results}[x][len(reported)]
    )
    assert hook(hook(STATE)) is STATE
    with pytest.raises(exception.HealthCheckError, match="device check failed: Xid 79"):
        hook(STATE)
    assert reported == results


def test_threaded_finalize_passes_arguments_times_out_and_survives_an_error():
    seen, release = {}, threading.Event()
    assert ThreadedFinalize(60, seen.update, [{"a": 1}], {"b": 2})(STATE) is STATE
    assert seen == {"a": 1, "b": 2}
    assert ThreadedFinalize(60, int, ["no number"])(STATE) is STATE
    with pytest.raises(exception.TimeoutError, match=r"Event\.wait outlasted 0\.01 s"):
        ThreadedFinalize(timedelta(milliseconds=10), release.wait)(STATE)
    release.set()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Compose(FaultCounter), r"write FaultCounter\(\)"),
        (lambda: Compose([FaultCounter()]), "cannot be called"),
        (lambda: ThreadedFinalize("5", print), "timedelta or a number"),
        (lambda: ThreadedFinalize(0, print), "must be positive"),
        (lambda: ThreadedFinalize(1, None), "function to run"),
        (lambda: RetryController(max_iterations=-1), "at least 0"),
    ],
)
def test_bad_arguments_name_the_fix(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_every_public_name_is_an_attribute():
    assert all(getattr(inprocess, name) for name in inprocess.__all__)
    assert not hasattr(inprocess, "Wraper")
