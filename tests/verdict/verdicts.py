"""Asking for a verdict, and modules that differ by side."""

import warnings

import pytest
import torch
from torch import nn

import npu_testkit as nt
from npu_testkit._base import current_run

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


class Ported(nn.Module):
    def __init__(self, on_cpu, on_device):
        super().__init__()
        self.on_cpu, self.on_device = on_cpu, on_device

    def forward(self, x, *others):
        return (self.on_cpu if x.is_cpu else self.on_device)(x, *others)


def draw(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def in_fp32(function):
    return lambda x, *others: function(x.float(), *others).to(x.dtype)


def heard(check, *args, **options):
    """Return what the audit and the report are told of a check."""
    results = []
    current_run.observers.append(results.append)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", nt.WeakCheckWarning)
            check(*args, **options)
    except nt.MismatchError:
        pass
    finally:
        current_run.observers.pop()
    (result,) = results
    return result


def verdict(check, *args, **options):
    result = heard(check, *args, **options)
    return "fails" if not result.passed else "warns" if result.weaknesses else "passes"


def parity(kernel, *args, **options):
    return verdict(nt.assert_parity, kernel, args, **options)


def allowances_used(kernel, *args, **options):
    result = heard(nt.assert_parity, kernel, args, **options)
    assert result.passed, result
    return {leaf.allowance for leaf in result.leaves} - {None}
