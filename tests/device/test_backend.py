import pytest
import torch
from torch import nn

import npu_testkit as nt
from npu_testkit._device import selection
from npu_testkit._device.backend import OperandBits
from npu_testkit._device.selection import backend
from tests.device.like_a_card import QUEUED_ERROR, failing_queue
from tests.simulator.conftest import npu, use_chip  # noqa: F401

pytestmark = pytest.mark.simulator


def test_a_refused_argument_leaves_the_device_alive():
    with pytest.raises(RuntimeError) as refused:
        torch.ones(2).npu() + torch.ones(3).npu()
    backend().require_alive(refused.value)
    assert backend().fatal_error is None


def test_allocations_are_counted_where_the_device_says():
    before = backend().allocations()
    torch.ones(2).npu()
    assert (backend().allocations() - before, selection._start("cpu").allocations()) == (1, None)


def test_a_dead_device_reports_its_first_error_from_then_on():
    device, kept = backend(), torch.ones(2).npu()
    with failing_queue() as fail:
        fail()
        with pytest.raises(RuntimeError, match=QUEUED_ERROR) as first:
            kept + 1
        assert kept.add_(1).tolist() == [1, 1]
        for use in (lambda: device.require_alive(first.value), lambda: device.require_alive(KeyError()), nt.device):
            with pytest.raises(nt.DeviceError, match=f"stopped computing.*RuntimeError: {QUEUED_ERROR}") as dead:
                use()
            assert dead.value.__cause__ is first.value


@pytest.mark.parametrize(
    ("chip", "mode", "cube", "bits"),
    [
        ("910B", None, None, OperandBits(11, None)),
        ("910B", "allow_fp32_to_fp16", None, OperandBits(11, 10, by_fp16=True)),
        ("910B", None, "USE_FP16", OperandBits(11, 10, by_fp16=True)),
        ("910B", None, "USE_HF32", OperandBits(11, 11)),
        ("950", None, "ALLOW_FP32_DOWN_PRECISION", OperandBits(10, 10)),
        ("910B", "allow_fp32_to_fp16", "KEEP_DTYPE", OperandBits(11, None)),
        ("310P", None, None, OperandBits(10, 10, by_fp16=True)),
        ("310P", "must_keep_origin_dtype", None, OperandBits(None, None)),
    ],
)
def test_operand_bits_are_those_that_a_product_keeps(use_chip, chip, mode, cube, bits):  # noqa: F811
    use_chip(chip)
    if mode:
        torch.npu.set_option({"ACL_PRECISION_MODE": mode})
    if cube:
        torch.npu.matmul.cube_math_type = torch.npu.CubeMathType[cube]
    assert backend().operand_bits() == bits
    steps = 1 + 2.0 ** -torch.arange(1, 24).reshape(-1, 1)
    assert ((steps.npu() @ torch.ones(1, 1).npu()).cpu() == steps).sum() == (bits.matmul or 23)


@pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")
@pytest.mark.parametrize(
    ("chip", "switch", "has"),
    [("A2", None, True), ("A2", False, False), ("A3", None, False), ("A3", True, True), ("950", None, False)],
)
def test_has_internal_formats_tells_whether_a_cast_takes_effect(use_chip, chip, switch, has):  # noqa: F811
    use_chip(chip)
    if switch is not None:
        torch.npu.config.allow_internal_format = switch
    cast = backend().cast_format(torch.ones(1, 2, 3, 4).npu(), nt.Format.NC1HWC0)
    assert backend().has_internal_formats() == (backend().format_of(cast) == nt.Format.NC1HWC0) == has


@pytest.mark.parametrize("jit", [False, True])
def test_place_module_gives_the_formats_of_a_moved_module(use_chip, jit):  # noqa: F811
    use_chip("A2")
    torch.npu.set_compile_mode(jit_compile=jit)
    moved, copied = (nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)) for _ in range(2))
    weight = copied._apply(lambda tensor: tensor.npu())[0].weight
    backend().place_module(copied)
    formats = [[*map(nt.formats.format_of, each.state_dict().values())] for each in (moved.npu(), copied)]
    assert formats[0] == formats[1]
    assert (nt.formats.format_of(weight) == nt.Format.FRACTAL_Z) == jit
