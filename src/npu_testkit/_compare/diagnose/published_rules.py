"""Which of Ascend's published rules a result meets, though it misses the default. Cards are less exact than CPUs."""

from __future__ import annotations

import dataclasses

from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standards.published import DualThousandth, MereMare, MixedTolerance, ShareRule, ThreeWay

# In each group, the first that is met is named.
_GROUPS: tuple[dict[str, ShareRule], ...] = (
    {"mixed_tolerance()": MixedTolerance(3, False), "mixed_tolerance(hf32=True)": MixedTolerance(3, True)},
    {"mixed_tolerance(2)": MixedTolerance(2, False), "mixed_tolerance(2, hf32=True)": MixedTolerance(2, True)},
    {"mere_mare()": MereMare(None, False), "mere_mare(hf32=True)": MereMare(None, True)},
    {"dual_thousandth()": DualThousandth()},
)


def note(pair: Pair) -> tuple[str, ...]:
    """Return the line that says so; none for a dtype that the rules do not cover."""
    if not pair.dtype.inexact or pair.dtype.bits < 8 or pair.dtype.mantissa_bits < 2:
        return ()
    pair, met = dataclasses.replace(pair, measure=False), []
    for group in _GROUPS:
        for name, rule in group.items():
            if (pair.dtype.bits == 32 or "hf32" not in name) and rule.is_met(pair):
                met.append(name + " (as zeros would)" * rule._zeros_would_pass(pair))
                break
    if pair.baseline and pair.dtype.bits > 8 and ThreeWay("L0")._judge(pair).passed:
        met.append("three_way()")
    listed = ", ".join(f"standards.{name}" for name in met)
    return (f"of Ascend's published rules, it would meet {listed or 'none'}",)
