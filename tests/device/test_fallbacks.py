"""On the real torch_npu, a fall-back is noticed by what happens."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import npu_testkit as nt
from npu_testkit._device.selection import backend

pytestmark = [pytest.mark.real, pytest.mark.as_recorded]


def values():
    return torch.arange(1.0, 9.0).to(nt.device())


def handed_over(function):
    with backend().cpu_fallbacks() as operators:
        function()
    return operators


FALLING_BACK = {
    "by torch": lambda x: torch.fmax(x, -x),
    "with a number": lambda x: torch.copysign(x, -1),
    "by the kernel itself": lambda x: x.std(correction=0.5),
    "inside another operator": lambda x: torch.cholesky_solve(x.view(2, 4), x[:4].view(2, 2)),
}


@pytest.mark.parametrize("name", FALLING_BACK)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_is_noticed_every_time(name, mode):
    for _ in range(2):
        with mode():
            assert len(handed_over(lambda: FALLING_BACK[name](values()))) == 1


@pytest.mark.parametrize("name", FALLING_BACK)
def test_a_check_fails_for_it(name):
    with pytest.raises(nt.MismatchError, match="CPU fallback"):
        nt.assert_parity(FALLING_BACK[name], (values().cpu(),))
    nt.assert_parity(FALLING_BACK[name], (values().cpu(),), allow_cpu_fallback=True)


def test_the_name_comes_from_stderr_or_else_the_line_is_named(capfd):
    assert handed_over(lambda: torch.special.bessel_y1(values())) == ["aten::special_bessel_y1.out"]
    (place,) = handed_over(lambda: values().var(correction=0.5))
    assert place.startswith("an operator in `(place,) = handed_over(")


def test_it_is_noticed_in_the_thread_of_a_backward_pass():
    weights, bags = torch.ones(8).to(nt.device()).requires_grad_(), torch.arange(8).to(nt.device())
    assert handed_over(lambda: torch.fmax(weights, bags).sum().backward())
    result = torch.special.i0e(weights)
    assert handed_over(lambda: result.sum().backward())


def test_the_users_own_copies_and_numbers_are_none():
    def work():
        x = values()
        for device in ("cpu", nt.device(), "cpu", nt.device()):
            x = x.to(device)
        for target, source in ((host := x.cpu(), x), (x, host)):
            target.copy_(source)
        assert (torch.tensor([1, 2], dtype=torch.int8) * 1.5).tolist() == [1.5, 3]
        assert F.relu(x * x.sum().item()).shape == x[x > 0].shape

    assert handed_over(work) == []


def test_two_threads_keep_their_own_findings_and_leave_the_warning_filters():
    filters, both = list(warnings.filters), threading.Barrier(2, timeout=60)

    def check(falls_back):
        with backend().cpu_fallbacks() as operators:
            both.wait()
            values().std(correction=0.5 if falls_back else 1)
            both.wait()
        return len(operators)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(check, [True, False])) == [1, 0]
    assert warnings.filters == filters
