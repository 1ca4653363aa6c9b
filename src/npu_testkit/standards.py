"""Accuracy rules, for the `standard=` argument of `assert_close`, `compare` and the parity checks.

Below, `a` is the actual value, `g` the expected one, `b` the baseline, and `d = |a - g|`. In every rule:

- Shapes must be equal, and two empty arrays pass.
- Integers and bools must be equal.
- NaN against NaN and equal infinities have no error, nor has an infinity where `g` overflows in the dtype of `a`.
  Any other infinity or NaN fails, and is never excused as an outlier.
- Tables go by the dtype of `a`. fp64 takes the figures of fp32 where a source has none, and complex numbers take
  those of their parts.
"""

from __future__ import annotations

import typing as _typing

from npu_testkit._device.loading import import_torch as _import_torch

_import_torch()

from npu_testkit._compare.api import tolerances as _tolerances  # noqa: E402
from npu_testkit._compare.standard import Standard  # noqa: E402
from npu_testkit._compare.standard import tolerance as _tolerance  # noqa: E402
from npu_testkit._compare.standards import linear as _linear  # noqa: E402
from npu_testkit._compare.standards import published as _published  # noqa: E402

__all__ = [
    "Standard",
    "allclose",
    "cosine",
    "default",
    "dual_thousandth",
    "exact",
    "mere_mare",
    "mixed_tolerance",
    "no_worse_than_baseline",
    "relative_rms",
    "three_way",
    "ulp",
]


def default() -> Standard:
    """Return the rule that applies when none is given. It follows the scale of the data.

    Every element needs `d <= rtol * |g| + k * scale`, and the root mean square of `d` over that allowance must be at
    most 1/2. `scale` is the upper quartile of the non-zero `|g|`, with masks such as -1e9 left out. `(rtol, k)` is
    (2^-16, 2^-13) for fp32, (2^-9, 2^-9) for fp16, (2^-6, 2^-6) for bf16 and (2^-36, 2^-33) for fp64; fp8 gets one
    rounding step. All zeros never pass for a `g` that is not. An all-zero `g` has no scale, and needs zeros.
    """
    return _linear.Default()


def allclose(
    rtol: float | None = None,
    atol: float | None = None,
    *,
    outliers: float = 0.0,
    outlier_atol: float | None = None,
    integer_atol: int = 0,
) -> Standard:
    """Return the rule `d <= atol + rtol * |g|` for every element, as in `torch.testing.assert_close`.

    Where `g` is zero, only `atol` counts.

    Args:
        rtol: Give both tolerances or neither. The defaults are those of `torch.testing.assert_close`.
        atol: See `rtol`.
        outliers: The share of the elements that may miss the rule. It needs `outlier_atol`.
        outlier_atol: The largest error that an outlier may have.
        integer_atol: By how much integers may differ, such as 1 for a quantising operator.
    """
    if rtol is not None or atol is not None:
        rtol, atol = _tolerances(rtol, atol)
    outliers = _tolerance(outliers, "outliers", below=1)
    if bool(outliers) != bool(outlier_atol):
        raise ValueError("give both outliers and outlier_atol, which caps their error, or neither")
    cap = _tolerance(outlier_atol or 0, "outlier_atol")
    return _linear.AllClose(rtol, atol, outliers, cap, int(_tolerance(integer_atol, "integer_atol")))


def exact() -> Standard:
    """Return the rule that every element is equal by value, as for msprobe's binary consistency.

    A wider `g` is first rounded to the dtype of `a`. The two zeros are equal. Unlike in msprobe, NaN equals NaN.
    """
    return _linear.Exact()


def ulp(steps: float = 1, *, outliers: float = 0.0) -> Standard:
    """Return the rule `d <= steps * ulp(g)`, where `ulp(g)` is the spacing of the dtype of `a` at `g`.

    The source is the ULP method of msprobe's API accuracy checker, whose limits are `ulp(1, outliers=0.001)` for
    16-bit floats and `ulp(32, outliers=0.05)` for fp32. At `g = 0` the spacing is that of the subnormal numbers;
    msprobe takes the far wider one at 1.

    Args:
        steps: The rounding steps that an element may be off.
        outliers: The share of the elements that may be off by more.
    """
    return _published.Ulp(_tolerance(steps, "steps"), _tolerance(outliers, "outliers", below=1))


def relative_rms(limit: float) -> Standard:
    """Return the rule `rms(d) / rms(g) <= limit`, as the tests of flash-linear-attention and sgl-kernel-npu use it.

    An all-zero `g` needs zeros. One wrong element among many can pass.
    """
    return _published.RelativeRms(_tolerance(limit, "limit"))


def cosine(minimum: float = 0.99) -> Standard:
    """Return the rule `a . g / (|a| |g|) >= minimum` on the flattened values, the first test of msprobe.

    All zeros pass only against all zeros. A constant factor goes unseen.
    """
    minimum = _tolerance(minimum, "minimum")
    if minimum > 1:
        raise ValueError(f"minimum must be at most 1, not {minimum!r}")
    return _published.Cosine(minimum)


def mere_mare(threshold: float | None = None, *, hf32: bool = False) -> Standard:
    """Return revision 1 of the CANN operator standard: `mean(r) < T` and `max(r) < 10 T`, for `r = d / (|g| + 1e-7)`.

    The source is `ops_precision_standard/experimental_standard.md` of cann/opbase, as of April 2026. Where `g` is
    zero, the 1e-7 alone divides. A correct matmul can fail it, where terms cancel.

    Args:
        threshold: `T`. The default is 2^-13 for fp32, 2^-10 for fp16, 2^-7 for bf16, 2^-3 for E4M3, 2^-2 for E5M2.
        hf32: Whether fp32 results were computed in HiFloat32, for which `T` is 2^-11.
    """
    if threshold is not None and not (threshold := _tolerance(threshold, "threshold")):
        raise ValueError("threshold must be above 0")
    return _published.MereMare(threshold, hf32)


def mixed_tolerance(revision: int = 3, *, hf32: bool = False) -> Standard:
    """Return CANN's mixed tolerance: `d <= atol + rtol * |g|` for 99% of the elements, and a cap on the largest `d`.

    The cap is the larger of the table's and 32 ULP of `g` at the worst element. Where `g` is zero, only `atol` counts.
    The sources are in `ops_precision_standard/` of cann/opbase: `experimental_standard.md` as of July 2026 for
    revision 2, and `mixed_tolerance_standard.md` for revision 3.

    Args:
        revision: 2 or 3. Revision 1 is `mere_mare`.
        hf32: Whether fp32 results were computed in HiFloat32, which has its own figures.
    """
    if revision not in _published.MIXED_REVISIONS:
        raise ValueError(f"revision is {revision!r}; valid values are 2 and 3 (revision 1 is standards.mere_mare())")
    return _published.MixedTolerance(revision, hf32)


def dual_thousandth() -> Standard:
    """Return msprobe's rule that 99.9% of the elements have `d / (|g| + eps) < 0.001`.

    `eps` is 2^-52 for an fp64 `g` and otherwise 2^-23, but 2^-8 for a bf16 `a`; where `g` is zero it alone divides.
    Correctly rounded bf16 values fail it against a wider `g`.
    """
    return _published.DualThousandth()


def three_way(level: _typing.Literal["L0", "L1", "L2"] = "L0") -> Standard:
    """Return CANN's commercial standard, which bounds the errors of `a` as multiples of those of `baseline=`.

    For `r = d / (|g| + 1e-7)`, the limits on max(r), mean(r) and rms(d) are 10, 2, 2 at L0; 5, 1.5, 1.5 at L1; and
    2, 1.2, 1.2 at L2. Small values, zeros included (`|g|` below 2^-14 for fp32, 2^-11 for fp16, 2^-8 for bf16), are
    judged apart: at most twice as many as in the baseline, or two, may have `d` above 2^-30 (fp32) or 2^-16.
    Against an exact baseline only an exact result passes. The source is
    `ops_precision_standard/commercial_standard.md` of cann/opbase; its rerun of a failure on 200 seeds is not done.
    """
    name = str(level).strip().upper()
    if name not in _published.LEVELS:
        raise ValueError(f"level is {level!r}; valid values are {', '.join(_published.LEVELS)}")
    return _published.ThreeWay(name)


def no_worse_than_baseline(
    times: float = 2.0, *, atol: float = 0.0, metric: _typing.Literal["max", "rms"] = "max"
) -> Standard:
    """Return the rule `metric(|a - g|) <= times * metric(|b - g|) + atol`. It needs `baseline=`.

    With "max" it is the rule of flash-attention's tests, and with "rms" that of torch.compile's. Against an exact
    baseline, all zeros included, only `atol` counts. An infinity or NaN in the baseline excuses nothing.
    """
    if metric not in ("max", "rms"):
        raise ValueError(f"metric is {metric!r}; valid values are max, rms")
    return _published.NoWorseThanBaseline(_tolerance(times, "times"), _tolerance(atol, "atol"), metric)
