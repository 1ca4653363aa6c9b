"""Accuracy rules, for the `standard=` argument of `assert_close`, `compare` and the parity checks.

Below, `a` is the actual value, `g` the expected one, `b` the baseline, and `d = |a - g|`. In every rule:

- Shapes must be equal, and two empty arrays pass.
- Integers and bools must be equal, unless the rule says otherwise.
- NaN against NaN and equal infinities have no error, nor has an infinity where `g` overflows in the dtype of `a`.
  Any other infinity or NaN fails, and is never allowed as an outlier.
- Tables go by the dtype of `a`. fp64 takes the figures of fp32 where a source has none, and complex numbers take
  those of their parts.
"""

from npu_testkit._device.loading import import_torch as _import_torch

_import_torch()

from npu_testkit._compare.standard import Standard  # noqa: E402
from npu_testkit._compare.standards.catalog import (  # noqa: E402
    allclose,
    cosine,
    custom,
    default,
    dual_thousandth,
    exact,
    integers,
    mere_mare,
    mixed_tolerance,
    no_worse_than_baseline,
    per_output,
    relative_rms,
    same_dtype,
    three_way,
    ulp,
)

__all__ = [
    "Standard",
    "allclose",
    "cosine",
    "custom",
    "default",
    "dual_thousandth",
    "exact",
    "integers",
    "mere_mare",
    "mixed_tolerance",
    "no_worse_than_baseline",
    "per_output",
    "relative_rms",
    "same_dtype",
    "three_way",
    "ulp",
]
