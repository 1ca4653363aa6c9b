"""Planting a fault in one of the device's kernels, so that each scenario can be shown to fail unchanged."""

import contextlib

import pytest
import torch

import npu_testkit as nt
from npu_testkit._execution.interception import Interceptor, base_name


class _FaultyKernel(Interceptor):
    def __init__(self, name, spoil):
        super().__init__()
        self.name, self.spoil, self.calls = name, spoil, 0

    def call(self, operator, args, kwargs):
        result = operator(*args, **kwargs)
        if base_name(operator) == self.name and not args[0].is_cpu:
            self.calls += 1
            return self.spoil(result)
        return result


@contextlib.contextmanager
def caught(name, spoil, match):
    """Expect a mismatch from the block, in which the device's operator of this name returns spoilt results."""
    if nt.device().type == "cpu":
        pytest.skip("the fault would be on both sides")
    with pytest.raises(nt.MismatchError, match=match), _FaultyKernel(name, spoil) as kernel:
        yield
    assert kernel.calls


def scaled(position, factor):
    """Spoil one of an operator's several results."""
    return lambda results: tuple(value * factor if n == position else value for n, value in enumerate(results))


def last_column_unwritten(result):
    return torch.cat([result[..., :-1], torch.zeros_like(result[..., -1:])], -1)
