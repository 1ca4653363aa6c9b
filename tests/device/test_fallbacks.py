import warnings

import pytest
import torch

import npu_testkit as nt
from npu_testkit._device import fallbacks
from npu_testkit._device.selection import backend

pytestmark = pytest.mark.ascend
DISPATCHER = (
    "CAUTION: The operator 'aten::fmax.out' is not currently supported on the NPU backend and will fall back to run "
    "on the CPU."
)
KERNEL = "CAUTION: The operator aten::logit, aten::logit_ is old. Now this operator will fallback to run on the CPU"


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_both_wordings_are_named_whatever_the_filters(action):
    with warnings.catch_warnings():
        warnings.simplefilter(action)
        with backend().cpu_fallbacks() as operators:
            for text in (DISPATCHER, KERNEL, DISPATCHER):
                warnings.warn(text, stacklevel=1)
    assert operators == ["aten::fmax.out", "aten::logit"]


def test_a_repeat_is_noticed_without_a_warning():
    values = torch.arange(3.0, device=nt.device())
    with backend().cpu_fallbacks() as operators:
        (moved,) = torch.ops.aten._to_cpu([values])  # what torch's fall-back does with the operands
    assert operators == [fallbacks._UNNAMED]
    assert (moved.device.type, moved.tolist()) == ("cpu", [0, 1, 2])


def test_ordinary_work_and_other_warnings_pass_through():
    with pytest.warns(FutureWarning, match="unrelated"), backend().cpu_fallbacks() as operators:
        (torch.ones(3, device=nt.device()) + 1).cpu()
        warnings.warn("unrelated", FutureWarning, stacklevel=1)
    assert operators == []
