"""Rounding scatters results about the truth. An error that many elements share shows far below the limit of one."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from npu_testkit._base.operands import HALVES
from npu_testkit._compare.dtypes import Values
from npu_testkit._compare.limits import typical_magnitudes
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import thresholds
from npu_testkit._verdict.measures import as_rows, finite
from npu_testkit._verdict.thresholds import FEWEST, MASK, ROUNDING

_SAMPLE, _SIDE = 2**13, 2**7
_LINES = 8
_HEADS = 32  # an axis up to this long may count heads or experts
_FEW = 32


def _steps(shape: torch.Size) -> tuple[int, int]:
    """Return the steps between the rows and the columns of a sample. They are odd, so as not to follow blocks."""
    columns = shape[-1] if shape else 1
    rows = shape.numel() // columns
    row_step = rows // max(_SIDE, _SAMPLE // columns) | 1
    return row_step, -(-rows // row_step) * columns // _SAMPLE | 1


def _grid(values: torch.Tensor) -> torch.Tensor:
    row_step, column_step = _steps(values.shape)
    return as_rows(values)[::row_step, ::column_step].double()


@functools.lru_cache(256)
def _parts(shape: torch.Size) -> list[tuple[list[str], Values]]:
    """Return the parts that a kernel may treat apart, for the sample's rows and for its columns: names and masks.

    A part spans eight lines or more, since one line may share its rounding errors.
    """
    steps, lengths = _steps(shape), (shape.numel() // shape[-1], shape[-1])
    rows, columns = (np.arange(0, length, step) for length, step in zip(lengths, steps, strict=True))
    by_row = {f" in quarter {n + 1} of the rows": 4 * rows // lengths[0] == n for n in range(4)}
    for axis, indices in enumerate(np.unravel_index(rows, shape[:-1] or (1,))):
        by_row |= {f" at index {n} of axis {axis}": indices == n for n in range(shape[axis] * (shape[axis] <= _HEADS))}
    by_column = {f" in quarter {n + 1} of the columns": 4 * columns // lengths[1] == n for n in range(4)}
    by_column |= {" in the even columns": columns % 2 == 0, " in the odd columns": columns % 2 == 1}
    by_column[f" in the last {_LINES} columns"] = columns >= lengths[1] - _LINES
    tables = [{name: mask for name, mask in table.items() if mask.sum() >= _LINES} for table in (by_row, by_column)]
    tables[0] = {"": rows >= 0, **tables[0]}
    return [(list(table), np.array(list(table.values()))) for table in tables]


def _one_sided_parts(shape: torch.Size, beyond: Values, chosen: Values) -> Iterator[tuple[str, Values]]:
    """Yield the parts in which half of the chosen errors are beyond the limit on one side, as a median there needs."""
    for axis, (names, masks) in enumerate(_parts(shape)):
        if names:
            above, below, count = (masks @ each.sum(1 - axis) for each in (beyond > 0, beyond < 0, chosen))
            for index in np.flatnonzero((2 * np.maximum(above, below) >= count) & (count >= FEWEST)):
                yield names[index], chosen & np.expand_dims(masks[index], 1 - axis)


def common_error(
    actual: torch.Tensor, truth: torch.Tensor, perturbed: Sequence[torch.Tensor] = ()
) -> tuple[float, str]:
    """Return the largest common factor or offset as a multiple of its limit, and in words. Up to 1 is no fault.

    `perturbed` are correct runs, which show what common error rounding causes here.
    """
    if actual.dtype not in ROUNDING or actual.numel() < FEWEST:
        return 0.0, ""
    noise = thresholds.shared_rounding(actual.dtype)
    centre, got = _grid(truth), _grid(actual).numpy()
    wanted, worst = centre.numpy(), (0.0, "")
    sizes = np.abs(wanted)
    with np.errstate(all="ignore"):
        if np.count_nonzero(np.abs(got - wanted) > noise * sizes) < FEWEST / 2:  # it was rounded once
            return worst
    typical, others = typical_magnitudes(centre).numpy(), [_grid(run).numpy() for run in perturbed]
    usable = np.isfinite(got) & (sizes >= torch.finfo(actual.dtype).tiny)
    kinds = (
        (wanted, (typical / 2 <= sizes) & (sizes <= MASK * typical), thresholds.COMMON_FACTOR),
        (sizes + typical, sizes < typical, thresholds.COMMON_OFFSET),
    )
    with np.errstate(all="ignore"):
        for unit, window, roundings in kinds:
            errors, chosen = (got - wanted) / unit, usable & window
            beyond = np.where(chosen & (np.abs(errors) > roundings * noise), errors, 0)
            for where, part in _one_sided_parts(actual.shape, beyond, chosen):
                if len(np.unique(wanted[part])) < FEWEST:  # equal values have equal errors
                    continue
                shown = [np.median(((run - wanted) / unit)[part]) for run in others]
                median, excess = _excess(errors[part], roundings * noise, noise, np.nan_to_num(shown))
                if excess > worst[0] * (1.5 if where and worst[0] > 1 else 1):  # name the whole if it is all off
                    size = f"{1 + median:.4g} times" if unit is wanted else f"about {median * typical.mean():+.2g} from"
                    worst = excess, f"the device's values{where} are {size} the reference's"
    return worst[0], f"{worst[1]}, which rounding does not explain"


def _excess(errors: Values, limit: float, noise: float, shown: Values) -> tuple[float, float]:
    median = float(np.median(errors))  # unlike a mean, it ignores the few elements behind a flipped step
    spread = 1.483 * float(np.median(np.abs(errors - median)))  # for normal errors, their standard deviation
    if len(shown):
        # The limit already holds a few rounded scalars. What the runs show beyond those is magnified rounding.
        magnified = np.mean(np.square(shown)) - (thresholds.RUN_BIAS * noise) ** 2
        limit = max(limit, thresholds.NOISE_BIAS * math.sqrt(max(magnified, 0)))
    chance = thresholds.STANDARD_ERRORS * 1.253 * spread / math.sqrt(len(errors))
    # Noise that keeps a vector's length turns it, which shortens its projection by about the variance.
    return median, abs(median) / (math.hypot(limit, chance) + spread**2)


def common_error_of_change(
    errors: torch.Tensor, change: torch.Tensor, stored: torch.Tensor, dtype: torch.dtype
) -> tuple[float, str]:
    """As `common_error`, for the factor of an update that is only a few steps of the `stored` value.

    A median would not resolve that, so this is a regression. Rounding may lose a small decay in every element, so the
    stored value is its second variable.
    """
    if dtype not in ROUNDING or errors.numel() < FEWEST:
        return 0.0, ""
    wrong, moved, kept = (_grid(each).numpy().ravel() for each in (errors, change, stored))
    sizes = np.abs(kept) + np.abs(moved)
    # A smaller update is rounded away, or not, by its size.
    chosen = np.isfinite(wrong + sizes) & (
        np.abs(moved) > thresholds.CHANGE * ROUNDING[dtype] * (sizes + torch.finfo(dtype).tiny)
    )
    if np.count_nonzero(chosen) < FEWEST:
        return 0.0, ""
    wrong, moved, kept = (each[chosen] / sizes[chosen] for each in (wrong, moved, kept))
    if kept.any():
        wrong, moved = (each - kept * (each @ kept) / (kept @ kept) for each in (wrong, moved))
    if (length := float(np.linalg.norm(moved))) < ROUNDING[dtype] * math.sqrt(len(moved)):
        return 0.0, ""
    factor = float(wrong @ moved) / length**2
    chance = thresholds.STANDARD_ERRORS * float(np.linalg.norm((wrong - factor * moved) * moved)) / length**2
    limit = math.hypot(thresholds.CHANGE * thresholds.shared_rounding(dtype), chance)
    text = f"the device's change is {1 + factor:.4g} times the reference's, which rounding does not explain"
    return abs(factor) / limit, text


def unanimous_factor(
    actual: torch.Tensor, truth: torch.Tensor, dtype: torch.dtype, noise: torch.Tensor | None = None
) -> float:
    """Return the factor by which all of the larger values are too large or too small for `dtype`; 1 if they differ.

    It needs no count of elements, but for a few it may be chance.
    """
    if dtype not in HALVES or actual.shape != truth.shape or not truth.numel():
        return 1.0
    got, wanted = (sample(each, _FEW).double().numpy() for each in (actual, truth))
    with np.errstate(all="ignore"):
        sizes = np.where(np.isfinite(got - wanted) & (np.abs(wanted) >= torch.finfo(dtype).tiny), np.abs(wanted), 0)
        limits = thresholds.COMMON_FACTOR * ROUNDING[dtype] * sizes
        limits += 0 if noise is None else thresholds.NOISE_BIAS * sample(noise, _FEW).numpy()
        chosen = sizes > sizes.max() / 4
        excess = ((got - wanted) * np.sign(wanted) / limits)[chosen]
        is_unanimous = chosen.any() and ((excess > 1).all() or (excess < -1).all())
    return float(np.median(got[chosen] / wanted[chosen])) if is_unanimous else 1.0


def is_scaled(actual: torch.Tensor, truth: torch.Tensor, limit: float) -> bool:
    """Tell whether quantised values are too large or too small on average, by more than `limit`. Most are equal."""
    got, wanted = (finite(sample(each, _SAMPLE).double()) for each in (actual, truth))
    products = (got - wanted) * wanted
    return bool(products.sum().abs() > limit * wanted.square().sum() + thresholds.STANDARD_ERRORS * products.norm())
