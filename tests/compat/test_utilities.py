import unittest
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit import compat
from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._compat import common_distributed, common_utils
from npu_testkit._device import selection


def pretend(kind="hardware", name="Ascend910B3", count=1):
    info = DeviceInfo(kind, "npu:0", name, "")
    return lambda: SimpleNamespace(info=info, device=SimpleNamespace(type="npu"), device_count=lambda: count)


def skip_reason(decorator):
    try:
        decorator(lambda: None)()
    except unittest.SkipTest as skip:
        return str(skip)
    return None


def test_the_device_as_a_string():
    assert compat.get_npu_device() == compat.set_npu_device() == str(nt.device())


def test_random_state_is_restored_after_an_error():
    device = nt.device()
    with pytest.raises(KeyError), compat.freeze_rng_state():
        drawn = torch.rand(3).tolist(), torch.rand(3, device=device).tolist()
        raise KeyError
    assert (torch.rand(3).tolist(), torch.rand(3, device=device).tolist()) == drawn


def test_indices_and_iterables():
    shapes = (), (2,), (2, 1)
    assert [list(compat.iter_indices(torch.ones(shape))) for shape in shapes] == [[], [0, 1], [(0, 0), (1, 0)]]
    assert [compat.is_iterable(value) for value in ("a", 1)] == [True, False]


def test_broadcast_pairs_keep_their_draw():
    np.random.seed(1)
    results = compat.test_2args_broadcast(torch.add)
    stream = np.random.RandomState(1)
    for (cpu, npu), shape in zip(results, [(1, 1, 1), (4, 5)], strict=True):
        expected = stream.rand(2, 3, 4, 5).astype(np.float32) + stream.rand(*shape).astype(np.float32)
        assert cpu.tolist() == expected.tolist()
        nt.assert_close(npu, expected)


def test_operators_in_a_profile():
    profile = SimpleNamespace(key_averages=lambda: [SimpleNamespace(key="cached_a"), SimpleNamespace(key="b")])
    expected = ["a"]
    assert compat.check_operators_in_prof(expected, profile, ["c"]) is True
    assert expected == ["a"]
    assert compat.check_operators_in_prof(["a", "c"], profile) is False
    assert compat.check_operators_in_prof(["a"], profile, ["b"]) is False
    with pytest.warns(UserWarning, match="empty"):
        assert compat.check_operators_in_prof([], SimpleNamespace(key_averages=list)) is False


def test_cycles_per_millisecond(monkeypatch):
    module = mock.Mock(**{"Event.return_value.elapsed_time.side_effect": [1000, *[2] * 7, 0.001]})
    measure = compat.get_cycles_per_ms.__wrapped__
    nt.device()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_device_module", lambda kind: module)
        assert measure() == 500_000
        del module._sleep
        with pytest.raises(RuntimeError, match="no _sleep"):
            measure()


@pytest.mark.parametrize(
    ("name", "key"),
    [("Ascend910B4-1", "Ascend910B"), ("Ascend910_9391", "Ascend910_93"), ("Ascend950PR", "Ascend950"), ("H100",) * 2],
)
def test_supported_devices(monkeypatch, name, key):
    monkeypatch.setattr(common_utils, "backend", pretend(name=name))
    assert skip_reason(compat.SupportedDevices(["Ascend310P", key])) is None
    assert skip_reason(compat.SupportedDevices(key)) is None
    reason = skip_reason(compat.SupportedDevices(["Ascend310P"]))
    assert reason == f"Only run on ['Ascend310P'], current device is {key}."


@pytest.mark.ascend
def test_cann_versions(monkeypatch):
    assert skip_reason(compat.SkipIfNotGteCANNVersion("8.1.RC1")) is None
    assert "Only run on 99.0.0 or greater, current cann" in skip_reason(compat.SkipIfNotGteCANNVersion("99.0.0"))
    monkeypatch.setattr(common_utils, "backend", lambda: selection._start("cpu"))
    assert "cpu has no CANN" in skip_reason(compat.SkipIfNotGteCANNVersion("8.1.RC1"))


def test_lapack(monkeypatch):
    monkeypatch.setattr(torch._C, "has_lapack", False)
    assert "without Lapack" in skip_reason(compat.SkipIfNoLapack())


class TestDistributed:
    @pytest.fixture
    def distributed(self, monkeypatch):
        """Stands for torch, so that no process group is opened."""
        fake = mock.Mock()
        monkeypatch.setattr(common_distributed, "torch", fake)
        monkeypatch.setattr(common_distributed.group, "torch", fake)
        return fake

    def test_skips_by_count(self, monkeypatch):
        monkeypatch.setattr(common_distributed, "device_under_test", pretend(count=2))
        assert skip_reason(compat.skipIfUnsupportMultiNPU(2)) is None
        assert skip_reason(compat.skipIfUnsupportMultiNPU(4)) == "Multi-NPU 4 condition not satisfied"
        assert compat.TEST_SKIPS["multi-npu-8"] == (75, "Need at least 8 ASCEND devices")

    @pytest.mark.parametrize(
        ("kind", "count", "backend"), [("hardware", 2, "hccl"), ("hardware", 0, "gloo"), ("simulated", 2, "hccl")]
    )
    def test_the_group_matches_the_cards(self, monkeypatch, distributed, kind, count, backend):
        monkeypatch.setattr(common_distributed, "device_under_test", pretend(kind, count=count))
        case, body = mock.Mock(world_size=2, rank=1, file_name="/store"), mock.Mock()
        compat.with_comms(body)(case, 5)
        body.assert_called_once_with(case, 5)
        case.destroy_pg.assert_called_once_with()
        distributed.distributed.init_process_group.assert_called_once_with(backend, "file:///store", None, 2, 1)
        assert distributed.get_device_module().set_device.call_args_list == [mock.call(1)] * (backend == "hccl")

    def test_a_failing_test_closes_its_group(self, distributed):
        with pytest.raises(ZeroDivisionError):
            compat.with_comms(lambda self: 1 / 0)(mock.Mock(world_size=1))
        distributed.distributed.destroy_process_group.assert_called_once_with()

    def test_refusals(self, monkeypatch, distributed):
        monkeypatch.setattr(common_distributed, "device_under_test", pretend("simulated"))
        for arguments, text in (
            (("nccl",), "not supported"),
            (("hccl", 9), "at least 9"),
        ):
            with pytest.raises(RuntimeError, match=text):
                compat.init_pg(*arguments)
        with pytest.raises(RuntimeError, match="Test function is None"):
            compat.with_comms(None)
