"""Every figure that decides a verdict beyond the standard, with its derivation."""

from __future__ import annotations

from typing import NamedTuple

import torch

ROUNDING = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 2.0**-21, torch.float64: 2.0**-40}
"""The largest relative error of one operator.

In 16 bits it is half a step. In fp32 it is four steps, since a card's `exp`, `rsqrt` and division err by a few. fp64
has no run in higher precision, and gets a sixteenth of its standard.
"""

DEVIATION = 0.425
"""The standard deviation of a rounding error, as a share of the largest, over all mantissas."""

TERMS_PER_ROUNDING = 256
"""A running fp32 sum of so many terms errs by one `ROUNDING`. The error grows as the root of the length."""


class Limits(NamedTuple):
    """The RMS of the errors, in units of the noise: of a tensor, of a row or another slice, and of one element.

    A part of `count` elements gets `sqrt(1 + few / count)` times as much, since chance counts for more there.
    """

    whole: float
    line: float
    element: float
    few: float


GLANCE = Limits(0.8, 1.6, 4.0, 0)
"""With no run to measure the noise: the noise is a rounding of the value and of a neighbour. One gives 0.6."""

HARD = 6.0
"""In fp32 a glance allows this much more where the CPU's own result uses half of it, as after a long sum: 2e-6."""

SAVED = 1.45
"""A gradient gets this much more at a glance, since a backward pass reads what the forward pass has rounded."""

MEASURED = Limits(1.5, 2.8, 10.0, 8)
"""A kernel that rounds four times as often as the runs show errs twice as much. A row may share two roundings."""

LESS_EXACT = 4.0
"""In 16 bits, times the reference's own error or one rounding of the result. Unfused attention has 2.7."""

AS_IF_NARROW = 0.5
"""In roundings of 16 bits: an fp32 result that errs more is hardly better than a 16-bit one.

Rounding the terms of a sum gives less, as 0.3 for the logits of a cross entropy. Rounding the sum gives 1.
"""

SHARED = 3.0
"""A part whose errors are one error counts as a single element, and thrice so: its noise is one draw too."""

LASTING = Limits(0.6, 1.3, 3.5, 4)
"""For an error that stays when the kernel is given fp32: no more than rounding the result, which gives 0.6."""

LASTING_SHARE = 0.0025
"""The share of the elements that may then be far off in their own scale: a rounded constant does that near a root."""

TABLE = 2.0
"""Where a table of constants reaches the result, that may be so much more: the table may be held in 16 bits."""

WIDE_SLACK = 2.0
"""In fp32 and fp64 no operator is more precise inside than outside, so each holds several roundings."""

CANCELLING = 2.0**-23
"""In fp32, `1 + erf(x)` and its kin lose a step of the typical value, however small their result is."""

UNITS_APART = 2.0**12
"""A row or column this far below the typical value is in other units, and takes no noise from the rest."""

OPERATOR_NOISE = {"narrow": 2.0, "wide": 32.0}
"""The most that the reference's own operators add, as a multiple of the noise from the inputs.

More comes from how the reference is written. The narrow limit is for products that are stored between operators, as
logits are: a long sum averages the inputs' noise, and a contrastive loss then errs 3 times as much. The wide limit is
for fp32, where the order of a sum of 2^18 terms counts, and for gradients: attention over 1024 keys reads a saved
output, whose error a whole row shares.
"""

CANCELLED = {2: 2.0**-4, 4: 2.0**-20}
"""By the bytes of the dtype: a truth below this share of the noise is zero. Its own error is 2^-9 of that."""

VANISHED = 2.0**-16
"""A result this far below its usual size has cancelled. A probe's large values are 2^10 times the usual ones."""

TERMS = 4.0
"""The terms that cancel in such a result may be so many times that size, as those of a dot product of 16 are."""

WIDE_TERMS = 2.0**10
"""The same for the terms that a kernel keeps in fp32, such as a logarithm of a sum of large values."""

UNFUSED = 4.0
"""How much more one element may be off if it is right in fp32: a 16-bit softmax gathers a row's roundings in one."""

FAR, FAR_SHARE = 8.0, 0.02
"""This share of the elements may be so many times their own noise off. Four runs put 0.6% there by chance."""

SPREAD = 7.0
"""In deviations: the mean relative error, cut off at 1/4, of normal values that share one noise. It is 4 to 6."""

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

SHORTEST_LINE = 4
"""A shorter row or column tells nothing about its scale."""

FEWEST = 16
"""Fewer different values than this may share an error by chance."""

COMMON_FACTOR = 2.0
"""In roundings: two rounded factors that all elements share, such as a mean and its root. In bf16 that is 0.78%."""

STANDARD_ERRORS = 5.0
"""An estimate lies this far from its centre once in two million."""

REPEATED = 3.0
"""In standard deviations, for what must show in two independent runs: once in 140,000."""

ONE_SIDE = 0.8
"""Flipped steps fall on one side if the surplus there is this share of them: nine in ten."""

DIRECTED = 0.97
"""Rounding is directed if this share of the values lie within a step on one side. A common factor reaches 0.92."""

UPDATE = 1 / 8
"""A result that differs from an input by less than this share is an update of it."""

STORES = 3
"""An update stores its result up to three times: after the decay, the step and a projection."""

CHANGE = 4.0
"""In roundings: the common factor of an update, whose rate, moments and corrections are each rounded."""

LOST_CHANGE = 0.25
"""The same where an update is no larger than a step of the stored value, so that a part of it may be rounded away."""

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

NEARBY = 8.0
"""In roundings: how far the inputs of a second run in fp32 are moved, so that each rounding in it comes out anew."""

KOLMOGOROV = 3.27
"""The limit of the Kolmogorov-Smirnov statistic that two samples of one distribution pass once in a billion."""

DRAW_COUNTS = (4, 64)
"""Of a random operator: a few draws show most to be ordinary, and 64 on each side tell a shift of two deviations."""

GROWING_GAIN = 2.0
"""In roundings, times the root of the number of layers: five standard deviations of a sum of rounded factors."""

SAMPLED = 2**17
"""The elements in the sample of a value that is at least eight times as large. Its RMS is known to far under 1%."""

CLEAR_IN_A_SAMPLE = 2.0
"""A sample decides only at this many times a limit, since a row of a correct result may err nearly that much more."""

RUN_COUNTS = (2, 6)
"""The perturbed runs of each kind: two pass most correct results, and six know the noise to 30%."""

HOPELESS = 16.0
"""An error this many times its limit needs no more runs. Two runs miss that much of the noise once in 2,500."""


def rounding(dtype: torch.dtype) -> float:
    """Return `ROUNDING` for real and complex dtypes. Integers and 8-bit floats are exact data, and give 0."""
    return ROUNDING.get(dtype.to_real() if dtype.is_complex else dtype, 0.0)
