"""The functions of `npu_testkit.standards`. They lie here so that a setting can name them too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from npu_testkit._compare.standard import Standard, Standards, tolerance, tolerances
from npu_testkit._compare.standards import linear, published
from npu_testkit._compare.standards.custom import Custom
from npu_testkit._compare.standards.integers import Integers
from npu_testkit._compare.standards.per_output import PerOutput, SameDtype, as_standard, entries_of

_Function = TypeVar("_Function", bound=Callable[..., Standard])

FUNCTIONS: dict[str, Callable[..., Standard]] = {}


def _public(function: _Function) -> _Function:
    function.__module__ = "npu_testkit.standards"
    FUNCTIONS[function.__name__] = function
    return function


def _flag(hf32: object) -> bool:
    if isinstance(hf32, str):
        raise TypeError(f"hf32 must be True or False, not {hf32!r}")
    return bool(hf32)


@_public
def default() -> Standard:
    """Return the rule that applies when none is given. It follows the scale of the data.

    Every element needs `d <= rtol * |g| + k * scale`, and the root mean square of `d` over that limit must be at
    most 1/2. `scale` is the upper quartile of the non-zero `|g|`, with masks such as -1000 left out; where some
    rows are much heavier than the others, each row has its own. `(rtol, k)` is
    (2^-16, 2^-13) for fp32, (2^-9, 2^-9) for fp16, (2^-6, 2^-6) for bf16 and (2^-36, 2^-33) for fp64; fp8 gets one
    rounding step. All zeros never pass for a `g` that is not. An all-zero `g` has no scale, and needs zeros.
    """
    return linear.Default()


@_public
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
        rtol, atol = tolerances(rtol, atol)
    outliers = tolerance(outliers, "outliers", below=1)
    if bool(outliers) != bool(outlier_atol):
        raise ValueError("give both outliers and outlier_atol, which caps their error, or neither")
    cap = tolerance(outlier_atol or 0, "outlier_atol")
    return linear.AllClose(rtol, atol, outliers, cap, int(tolerance(integer_atol, "integer_atol")))


@_public
def integers(off_by: int = 1, share: float = 0.02) -> Standard:
    """Return the rule that integers are off by at most `off_by`, in at most a `share` of the elements.

    It suits a quantising operator, where a value near a rounding boundary may fall on either side. Floats beside the
    integers, such as scales, keep the default standard. Bools must be equal.

    Args:
        off_by: The largest difference.
        share: From 0 to 1. The count that it allows is rounded down, so 0.02 allows none of 49 elements.
    """
    if not tolerance(off_by, "off_by").is_integer():
        raise ValueError(f"off_by must be a whole number, not {off_by!r}")
    if tolerance(share, "share") > 1:
        raise ValueError(f"share must be from 0 to 1 (2% is 0.02), not {share!r}")
    return Integers(int(off_by), float(share))


@_public
def per_output(outputs: Sequence[object] | Mapping[Any, object], *, others: Standard | None = None) -> Standard:
    """Return a standard for each output. A plain tuple, list or dict as `standard=` is short for this.

    Args:
        outputs: Standards in a tuple or list, by position, or in a dict, by position, key or field name. They may be
            nested, and an entry covers all that lies inside its output. In a parity check, a key may also be a name
            from the report, such as "gradient of argument 0". An entry that matches nothing is an error in the check.
        others: The standard where an entry is missing or None. Without it, that is the default.
    """
    if not isinstance(outputs, (tuple, list, Mapping)):
        raise TypeError(f"outputs must be a tuple, list or dict of standards, not {outputs!r}")
    rest = None if others is None else as_standard(others, "others")
    if isinstance(rest, PerOutput):
        raise TypeError("others must be one standard, not one for each output")
    return PerOutput(tuple(entries_of(outputs)), rest)


@_public
def same_dtype(standard: Standards | None = None) -> Standard:
    """Return a standard with which a parity check takes the CPU's run at the device's dtype as the truth.

    Otherwise the truth is the reference in higher precision. Use this where a kernel must round or overflow just as
    the reference does. In `assert_close` and `compare`, which are given `expected`, it changes nothing.

    Args:
        standard: The rule to apply, or one for each output. Without it, that is the default.
    """
    inner = None if standard is None else as_standard(standard)
    if not isinstance(inner, PerOutput):
        return SameDtype(inner)
    return PerOutput(tuple((keys, item and SameDtype(item)) for keys, item in inner.entries), SameDtype(inner.others))


@_public
def exact() -> Standard:
    """Return the rule that every element is equal by value, as for msprobe's binary consistency.

    A wider `g` is first rounded to the dtype of `a`. The two zeros are equal. Unlike in msprobe, NaN equals NaN.
    """
    return linear.Exact()


@_public
def ulp(steps: float = 1, *, outliers: float = 0.0) -> Standard:
    """Return the rule `d <= steps * ulp(g)`, where `ulp(g)` is the spacing of the dtype of `a` at `g`.

    The source is the ULP method of msprobe's API accuracy checker, whose limits are `ulp(1, outliers=0.001)` for
    16-bit floats and `ulp(32, outliers=0.05)` for fp32. At `g = 0` the spacing is that of the subnormal numbers;
    msprobe takes the far wider one at 1.

    Args:
        steps: The rounding steps that an element may be off.
        outliers: The share of the elements that may be off by more.
    """
    return published.Ulp(tolerance(steps, "steps"), tolerance(outliers, "outliers", below=1))


@_public
def relative_rms(limit: float) -> Standard:
    """Return the rule `rms(d) / rms(g) <= limit`, as the tests of flash-linear-attention and sgl-kernel-npu use it.

    An all-zero `g` needs zeros. One wrong element among many can pass.
    """
    return published.RelativeRms(tolerance(limit, "limit"))


@_public
def cosine(minimum: float = 0.99) -> Standard:
    """Return the rule `a . g / (|a| |g|) >= minimum` on the flattened values, the first test of msprobe.

    All zeros pass only against all zeros. A constant factor goes unseen.
    """
    minimum = tolerance(minimum, "minimum")
    if minimum > 1:
        raise ValueError(f"minimum must be at most 1, not {minimum!r}")
    return published.Cosine(minimum)


@_public
def mere_mare(threshold: float | None = None, *, hf32: bool = False) -> Standard:
    """Return revision 1 of the CANN operator standard: `mean(r) < T` and `max(r) < 10 T`, for `r = d / (|g| + 1e-7)`.

    The source is `ops_precision_standard/experimental_standard.md` of cann/opbase, as of April 2026. Where `g` is
    zero, the 1e-7 alone divides. A correct matmul can fail it, where terms cancel.

    Args:
        threshold: `T`. The default is 2^-13 for fp32, 2^-10 for fp16, 2^-7 for bf16, 2^-3 for E4M3, 2^-2 for E5M2.
        hf32: Whether fp32 results were computed in HiFloat32, for which `T` is 2^-11.
    """
    if threshold is not None and not (threshold := tolerance(threshold, "threshold")):
        raise ValueError("threshold must be above 0")
    return published.MereMare(threshold, _flag(hf32))


@_public
def mixed_tolerance(revision: int = 3, *, hf32: bool = False) -> Standard:
    """Return CANN's mixed tolerance: `d <= atol + rtol * |g|` for 99% of the elements, and a cap on the largest `d`.

    The cap is the larger of the table's and 32 ULP of `g` at the worst element. Where `g` is zero, only `atol` counts.
    The sources are in `ops_precision_standard/` of cann/opbase: `experimental_standard.md` as of July 2026 for
    revision 2, and `mixed_tolerance_standard.md` for revision 3.

    Args:
        revision: 2 or 3. Revision 1 is `mere_mare`.
        hf32: Whether fp32 results were computed in HiFloat32, which has its own figures.
    """
    if revision not in published.MIXED_REVISIONS:
        raise ValueError(f"revision is {revision!r}; valid values are 2 and 3 (revision 1 is standards.mere_mare())")
    return published.MixedTolerance(revision, _flag(hf32))


@_public
def dual_thousandth() -> Standard:
    """Return msprobe's rule that 99.9% of the elements have `d / (|g| + eps) < 0.001`.

    `eps` is 2^-52 for an fp64 `g` and otherwise 2^-23, but 2^-8 for a bf16 `a`; where `g` is zero it alone divides.
    Correctly rounded bf16 values fail it against a wider `g`.
    """
    return published.DualThousandth()


@_public
def three_way(level: Literal["L0", "L1", "L2"] = "L0") -> Standard:
    """Return CANN's commercial standard, which bounds the errors of `a` as multiples of those of `baseline=`.

    For `r = d / (|g| + 1e-7)`, the limits on max(r), mean(r) and rms(d) are 10, 2, 2 at L0; 5, 1.5, 1.5 at L1; and
    2, 1.2, 1.2 at L2. Small values, zeros included (`|g|` below 2^-14 for fp32, 2^-11 for fp16, 2^-8 for bf16), are
    judged apart: at most twice as many as in the baseline, or two, may have `d` above 2^-30 (fp32) or 2^-16.
    Against an exact baseline only an exact result passes. The source is
    `ops_precision_standard/commercial_standard.md` of cann/opbase; its rerun of a failure on 200 seeds is not done.
    """
    name = str(level).strip().upper()
    if name not in published.LEVELS:
        raise ValueError(f"level is {level!r}; valid values are {', '.join(published.LEVELS)}")
    return published.ThreeWay(name)


@_public
def no_worse_than_baseline(times: float = 2.0, *, atol: float = 0.0, metric: Literal["max", "rms"] = "max") -> Standard:
    """Return the rule `metric(|a - g|) <= times * metric(|b - g|) + atol`. It needs `baseline=`.

    With "max" it is the rule of flash-attention's tests, and with "rms" that of torch.compile's. Against an exact
    baseline, all zeros included, only `atol` counts. An infinity or NaN in the baseline allows nothing.
    """
    if metric not in ("max", "rms"):
        raise ValueError(f"metric is {metric!r}; valid values are max, rms")
    return published.NoWorseThanBaseline(tolerance(times, "times"), tolerance(atol, "atol"), metric)


@_public
def custom(function: Callable[[Any, Any], object], name: str | None = None) -> Standard:
    """Return the rule that `function(actual, expected)` states. It returns a bool, or raises AssertionError.

    It is called for each pair of tensors, integers too, with copies on the CPU that have one shape. `expected` may be
    the wider float. If it would pass all zeros too, the check is weak. `name` is what messages call the rule.
    """
    if not callable(function):
        raise TypeError(f"custom takes a function of actual and expected, not {type(function).__name__}")
    return Custom(function, name or f"the standard {getattr(function, '__name__', type(function).__name__)}")
