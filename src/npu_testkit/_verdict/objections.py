"""Tests for errors that rounding cannot give. Each is a pure function of float64 tensors of one shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import measures, thresholds
from npu_testkit._verdict.measures import finite, rms
from npu_testkit._verdict.thresholds import FEWEST, STANDARD_ERRORS, Limits

_SAMPLE = 2**13


class Objection(NamedTuple):
    """`excess` is the finding as a multiple of its limit: up to 1 it is none."""

    excess: float = 0.0
    text: str = ""


def _parts(shape: torch.Size, limits: Limits) -> Iterator[tuple[str, list[int], float]]:
    """Yield each way in which a kernel may split a tensor: a name for an index, the axes within a part, its limit."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    yield "", axes, limits.whole
    for axis in axes if len(axes) > 1 else ():
        name = " in column {}" if axis == axes[-1] else f" at index {{}} of axis {axis}"
        yield name, [other for other in axes if other != axis], limits.line
    if len(axes) > 2:
        yield " in row {}", axes[-1:], limits.line
    yield " in one element", [], limits.element


def _sums(values: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return (values.sum(axes) if axes else values).flatten()


def _coherence(runs: Sequence[torch.Tensor], axes: list[int]) -> float:
    """Return how far the errors within a part are one error: 1 over the number of independent ones."""
    pairs = itertools.pairwise(runs) if axes else ()
    cosines = [_sums(a * b, axes).square() / _sums(a * a, axes) / _sums(b * b, axes) for a, b in pairs]
    return float(torch.cat(cosines).nanmean().nan_to_num()) if cosines else 0.0


def too_large(
    squares: torch.Tensor, limits: Limits, *, chance: float = 0.0, kinds: Sequence[Sequence[torch.Tensor]] = ()
) -> Objection:
    """Find the part whose errors are furthest over their limit. `squares` are in units of the noise.

    `chance` is how much of any part's sum may be accident. `kinds` holds the errors of correct runs, by their cause.
    """
    found = []
    for name, axes, limit in _parts(squares.shape, limits):
        sums = _sums(squares, axes)
        count, (largest, index) = squares.numel() // len(sums), sums.max(0)
        size = math.sqrt(max(float(largest) - chance, 0) / count)
        shared = max([0, *(_coherence(runs, axes) - 1 / count for runs in kinds if size > limit)])
        few = limits.few * (1 / count + thresholds.SHARED * shared)
        excess = size / min(limit * math.sqrt(1 + few), limits.element)
        text = f"the error{name.format(int(index))} is {excess:.3g} times what rounding explains"
        found.append(Objection(excess, text))
    return Objection(max(found).excess, next((each.text for each in found if each.excess > 1), ""))


def too_many(is_far: torch.Tensor, share: float) -> Objection:
    """Small values take no excuse from their large neighbours, if many are far off in their own scale."""
    count, expected = int(is_far.sum()), share * is_far.numel()
    text = f"{count} of {is_far.numel()} elements are further off than rounding moves each of them"
    return Objection(count / (expected + thresholds.REPEATED * math.sqrt(expected) + 2), text)


def slope(errors: torch.Tensor, direction: torch.Tensor) -> tuple[float, float]:
    """Return the multiple of `direction` that the errors hold, and how much of that may be chance."""
    if not (length := float(direction.square().sum())):
        return 0.0, 0.0
    factor = float((errors * direction).sum()) / length
    return factor, STANDARD_ERRORS * float(((errors - factor * direction) * direction).norm()) / length


def common_factor(
    errors: torch.Tensor, truth: torch.Tensor, moves: Sequence[torch.Tensor], noise: torch.Tensor, allowed: float
) -> tuple[float, Objection]:
    """Return the factor that all values are off by, less 1, and whether that is too much.

    `moves` are the errors of correct runs, which show what common factor rounding causes here.
    """
    unit, most = sample(noise, _SAMPLE), thresholds.MEASURED.element * thresholds.UNFUSED
    direction = finite(sample(truth, _SAMPLE) / unit)
    own, *shown = (finite(sample(each, _SAMPLE) / unit) for each in (errors, *moves))
    if len(sample(truth, _SAMPLE).unique()) < FEWEST or not direction.any():  # equal values have equal errors
        return 0.0, Objection()
    factor, chance = slope(own.clamp(-most, most), direction)
    magnified = thresholds.REPEATED * math.sqrt(sum(slope(run, direction)[0] ** 2 / len(shown) for run in shown))
    # Noise that keeps a vector's length turns it, which shortens its projection by about the variance.
    turned = float((own - factor * direction).clamp(-most, most).square().sum() / direction.square().sum())
    excess = abs(factor) / (math.hypot(max(allowed, magnified), chance) + turned)
    if excess <= 1:
        return factor, Objection(excess)
    # Capping the errors keeps outliers from deciding, but understates a large factor, and makes one of any gross fault.
    shown_factor = slope(own, direction)[0]
    is_the_cause = rms(own - shown_factor * direction) <= most + thresholds.GROSS * rms(own)
    text = f"the device's values are {1 + shown_factor:.7g} times the reference's, which rounding does not explain"
    return factor, Objection(excess, text if is_the_cause else "")


def scaled_change(errors: torch.Tensor, change: torch.Tensor, stored: torch.Tensor, allowed: float) -> Objection:
    """Find a common factor of an update. Rounding may lose a small decay in every element, which is no such factor."""
    sizes = stored.abs() + change.abs()
    wrong, moved, kept = (finite(each / sizes) for each in (errors, change, stored))
    if len(wrong) < FEWEST:
        return Objection()
    wrong, rest = (each - kept * slope(each, kept)[0] for each in (wrong, moved))
    if rest.norm() <= thresholds.GROSS * moved.norm():
        return Objection()
    factor, chance = slope(wrong, rest)
    text = f"the device's change is {1 + factor:.4g} times the reference's, which rounding does not explain"
    return Objection(abs(factor) / math.hypot(allowed, chance), text)


def _sides(truth: torch.Tensor) -> dict[tuple[str, str], torch.Tensor]:
    return {("towards zero", "away from zero"): truth.sign(), ("down", "up"): torch.ones_like(truth)}


def directed_rounding(errors: torch.Tensor, truth: torch.Tensor, dtype: torch.dtype) -> Objection:
    """Find a result that was cut off, or rounded up or down, and not rounded to the nearest value."""
    truth = finite(sample(truth, _SAMPLE))
    step = measures.steps(truth, dtype)
    inexact = (truth.to(dtype) - truth).abs() > step / 32
    shares, truth = (sample(errors, _SAMPLE) / step)[inexact], truth[inexact]
    if len(truth.unique()) >= 4 * FEWEST:
        for names, side in _sides(truth).items():
            for name, sign in zip(names, (-1, 1), strict=True):
                if ((shares * side * sign - 1 / 2).abs() < 1 / 2).double().mean() >= thresholds.DIRECTED:
                    return Objection(2.0, f"the device's values are rounded {name}, and not to the nearest")
    return Objection()


def one_sided(flips: Sequence[torch.Tensor], truth: torch.Tensor) -> Objection:
    """Rounding flips steps either way. `flips` has, for each independent run, the errors that are flips."""
    certainty = thresholds.REPEATED if len(flips) > 1 else STANDARD_ERRORS
    counts = [int(each.count_nonzero()) for each in flips]
    limits = [max(thresholds.ONE_SIDE * count, certainty * math.sqrt(count), 1) for count in counts]
    for names, side in _sides(truth).items():
        surpluses = [float((each.sign() * side).sum()) / limit for each, limit in zip(flips, limits, strict=True)]
        if min(surpluses) > 1 or max(surpluses) < -1:
            text = f"{counts[0]} values are off, nearly all {names[surpluses[0] > 0]}; rounding flips steps either way"
            return Objection(min(map(abs, surpluses)), text)
    return Objection()
