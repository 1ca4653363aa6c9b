import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import npu_testkit as nt
from npu_testkit._device import fallbacks
from npu_testkit._device.selection import backend
from tests.device.like_a_card import backward_in_another_thread, fall_back

pytestmark = pytest.mark.simulator


def values():
    return torch.arange(3.0, device=nt.device())


def test_the_name_comes_from_stderr_and_is_kept_for_a_repeat(capfd):
    for first in (True, False):
        with backend().cpu_fallbacks() as operators:
            result = fall_back("aten::fmax.out", torch.fmax, values(), -values(), warns=first)
        assert (operators, result.tolist()) == (["aten::fmax.out"], [0, 1, 2])
    assert capfd.readouterr().err.count("CAUTION") == 1


def test_without_a_warning_the_line_is_named():
    with backend().cpu_fallbacks() as operators:
        torch.ops.aten._to_cpu([values()])
    assert len(operators) == 1
    assert operators[0].startswith("an operator in `torch.ops.aten._to_cpu([values()])` (test_fallbacks.py:")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("number", [-1.5, 3, True, 1j])
def test_numbers_pass_through_and_promote_as_numbers(number, mode):
    with backend().cpu_fallbacks():
        pass
    counts = torch.tensor([1, 2], dtype=torch.int8)
    with mode():
        result = fall_back("aten::mul.out", torch.mul, counts.to(nt.device()), number, warns=False)
        (moved,) = fallbacks._to_cpu([number])
    assert (result.dtype, result.tolist()) == ((counts * number).dtype, (counts * number).tolist())
    assert torch.result_type(counts, moved) == result.dtype


def test_a_fall_back_in_the_backward_thread_is_noticed():
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, tensor: tensor.clone())
        backward = staticmethod(lambda context, gradient: torch.ops.aten._to_cpu([gradient])[0].npu())

    with backward_in_another_thread(), backend().cpu_fallbacks() as operators:
        Slow.apply(values().requires_grad_()).sum().backward()
    assert operators == ["an operator in SlowBackward"]


def test_a_kernel_that_goes_to_the_host_by_itself_is_noticed():
    """Every kernel of the simulator does so."""
    index, on_host = torch.tensor([0, 0, 1]), torch.arange(3.0)
    library = fallbacks.observe_self_copying_kernels.__wrapped__()
    try:
        with backend().cpu_fallbacks() as operators:
            expected = on_host.scatter_reduce(0, index, on_host, "amax")
            assert operators == []
            assert values().scatter_reduce(0, index.npu(), values(), "amax").tolist() == expected.tolist()
    finally:
        library._destroy()
    assert operators == ["aten::scatter_reduce.two"]


def test_two_threads_keep_their_own_findings_and_leave_the_warning_filters():
    filters, show, both = list(warnings.filters), warnings.showwarning, threading.Barrier(2, timeout=60)

    def check(falls_back):
        with backend().cpu_fallbacks() as operators:
            both.wait()
            if falls_back:
                torch.ops.aten._to_cpu([values()])
            both.wait()
            assert warnings.filters == filters
        return len(operators)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(check, [True, False])) == [1, 0]
    assert (warnings.filters, warnings.showwarning) == (filters, show)


def test_ordinary_work_and_other_warnings_pass_through():
    with pytest.warns(FutureWarning, match="unrelated"), backend().cpu_fallbacks() as operators:
        (values() + 1).cpu()
        warnings.warn("unrelated", FutureWarning, stacklevel=1)
    assert operators == []
