"""Every figure that decides a verdict beyond the standard, with its derivation."""

from __future__ import annotations

import torch

ROUNDING = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 2.0**-22, torch.float64: 2.0**-51}
"""The largest relative error of one operator: half a step in 16 bits. Wider vector maths is good to two steps."""

GROSS = 0.1
"""The relative RMS error at which a result has lost its first decimal digit. bf16 carries two and a half."""

GROSS_IN_A_ROW = 0.5
"""The same for one row. A row shares its errors, so the worst of thousands has five times the RMS."""

LIGHTEST_ROW = 1 / 8
"""As a share of a typical row. One outlier makes the rest of a normalised row of 64 this light.

A gradient's rows count as typical ones, since whole rows of it cancel, as the first of causal attention does.
"""

MASK = 32.0
"""A value this many times the typical one is a mask or an outlier. Normal data ends below 8."""

FEWEST = 16
"""Fewer elements than this have no usable median, and chance may cancel all of them."""

COMMON_FACTOR = 2.0
"""In roundings: two rounded factors that all elements share, such as a mean and its root. In bf16 that is 0.78%."""

COMMON_OFFSET = 1.5
"""In roundings of the typical value: one rounded term that all elements share, which may be half as large again."""

STANDARD_ERRORS = 5.0
"""A median lies this far from its centre once in two million."""

CHANGE = 4.0
"""In roundings of the stored value: an update stores it up to three times, and rounds a constant."""

NOISE_RMS = 2.0
"""A perturbed input stands for one or two roundings. A kernel that rounds four times as often errs twice as much."""

NOISE_PEAK = 8.0
"""In standard deviations of the noise: four of such a kernel's. The standard's own limit comes on top."""

RUN_BIAS = 1.5
"""In roundings: the common error that three perturbed scalars give a run at most, as in the gradient of a loss."""

NOISE_BIAS = 3.0
"""In standard deviations of what perturbed runs have in common beyond that: exceeded once in 400."""

ACCURATE_IN_FP32 = 2.0**-8
"""A median error, as a share of the 16-bit limit. One 16-bit rounding gives 2^-5, and fp32 arithmetic 2^-12 or less."""

CANCELLED = {2: 1 / 16, 4: 2.0}
"""By the bytes of the dtype: a truth below this multiple of the noise is zero.

For 16-bit data the truth's own error is 2^-13 of the noise, and a result that only noise ruins is about as large as
the noise. For wider data the reference may compute in fp32 itself, so that the truth is one more noisy run.
"""

UNCERTAINTY = 4.0
"""In standard deviations: how far rounding may move the operand of a step or a selection. Two roundings are added."""

FLIP_REACH = 2.0
"""Times the largest move in runs that flip steps at random: other flips in a run may cancel half of one's effect."""

SUBGRADIENT_STEP = 2.0**-20
"""How far beside the input a gradient is taken: 8 steps of fp32, and a sixteenth of its standard."""

JUMP = 2.0**-10
"""A gradient that moves by more than this over that step has jumped: a smooth one needs a condition number of 256."""

SHARES = 8.0
"""In roundings of their norm: four standard deviations of a sum of shared gradients, each rounded twice."""

UNFUSED_SHARE, UNFUSED_EXCESS = 0.1, 8.0
"""A 16-bit softmax gathers a row's roundings in one element, of ten or more; 64 roundings add up to 8 of one."""

HOPELESS = 2.0
"""More perturbed runs refine the estimate of the noise, but do not double it: an error this far out stays a miss."""


def rounding(dtype: torch.dtype) -> float:
    """Return `ROUNDING` for real and complex dtypes. Integers and 8-bit floats are exact data, and give 0."""
    return ROUNDING.get(dtype.to_real() if dtype.is_complex else dtype, 0.0)


def shared_rounding(dtype: torch.dtype) -> float:
    """Return the rounding of a value that many elements share. In fp32 that may be HF32's, which equals fp16's."""
    return max(rounding(dtype), ROUNDING[torch.float16])
