"""A correct formula written as a chain of 16-bit operators, checked against a fused reference.

The chain rounds where the reference does not, and the residue may gather in a few elements: in a textbook softmax, in
the gradient of each row's maximum. That is excused within limits, and only if the kernel is right when given fp32.
"""

from __future__ import annotations

import dataclasses
import math

import torch

from npu_testkit._compare.api import evaluate
from npu_testkit._execution.running import Run, Setting
from npu_testkit._verdict.agreement import SIDES, Leaves
from npu_testkit._verdict.reference import Reference, Values, values_of

_AS_FP32 = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_SHARE = 0.1  # of the elements
_EXCESS = 8  # times the standard's limit


def _softened(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the expected values, moved so that the largest errors count for a fraction of what they are."""
    errors = (actual.double() - expected).nan_to_num(0, 0, 0).flatten()
    worst = errors.abs().topk(math.floor(_SHARE * len(errors))).indices
    shift = torch.zeros_like(errors).index_copy_(0, worst, errors[worst] * (1 - 1 / _EXCESS))
    return expected + shift.view(expected.shape)


def _in_fp32(reference: Reference, setting: Setting) -> Values:
    try:
        run = Run(reference.case, dataclasses.replace(setting, dtypes=_AS_FP32), on_device=True)
        run.backward(reference.upstream)
        return values_of(run, reference.changed)
    except Exception:  # a kernel for 16 bits only gets no allowance
        return {}


def by_formula(leaves: Leaves, actual: Values, reference: Reference, setting: Setting) -> Leaves:
    """Pass what misses the standard in a few elements, by little, and not at all in fp32."""
    near = {}
    for label, leaf in leaves.items():
        if leaf.passed:
            continue
        got, expected = actual[label], reference.expected[label]
        if got.dtype in _AS_FP32 and expected.dtype not in _AS_FP32 and got.shape == expected.shape:
            near[label] = evaluate(got, _softened(got, expected), path=label, names=SIDES).leaves[0]
    near = {label: leaf for label, leaf in near.items() if leaf.passed}
    precise = _in_fp32(reference, setting) if near else {}
    return leaves | {
        label: leaf
        for label, leaf in near.items()
        if label in precise
        and precise[label].dtype == torch.float32
        and evaluate(precise[label], reference.expected[label]).passed
    }
