"""Integer tensors that point into other tensors, and keeping them valid when sizes change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from npu_testkit._execution.setting import NotApplicableError

Axis = tuple[str, int]
Shapes = Mapping[str, Sequence[int]]

INDEX_DTYPES = (torch.int32, torch.int64)


def _other_axes(name: str, shapes: Shapes) -> dict[Axis, int]:
    """Return the lengths of the other tensors' axes, leading axes first."""
    axes = [(other, axis) for other, shape in shapes.items() if other != name for axis in range(len(shape))]
    return {axis: shapes[axis[0]][axis[1]] for axis in sorted(axes, key=lambda axis: axis[1])}


def is_sorted(values: torch.Tensor) -> bool:
    """Two values are in order by chance, unless they start at 0 as offsets do."""
    if values.dim() != 1 or values.is_complex() or len(values) < 2 or values.dtype == torch.bool:
        return False
    return bool((values[1:] >= values[:-1]).all() and values[0] != values[-1] and (len(values) > 2 or values[0] == 0))


def may_point_into(values: torch.Tensor, lengths: Sequence[int]) -> bool:
    """Tell whether integers may be indices, offsets or lengths for an axis of one of these lengths."""
    return values.dtype in INDEX_DTYPES and bool(values.numel()) and int(values.max()) <= max(lengths, default=-1)


def _split_axis(name: str, values: torch.Tensor, shapes: Shapes) -> tuple[Axis, bool] | None:
    """Return the axis that the values cut into segments, and whether they are the segments' lengths or their ends."""
    if values.dim() != 1 or len(values) < 2 or values.min() < 0:
        return None
    for axis, length in _other_axes(name, shapes).items():
        if length != len(values) and is_sorted(values) and values[-1] == length:
            return axis, False
        if length != len(values) and not axis[1] and values.sum() == length:
            return axis, True
    return None


def _segment_ends(old: torch.Tensor, count: int, total: int) -> torch.Tensor:
    """Return `count` sorted offsets that end at `total`, spread as the old ones are. No new segment is empty."""
    from_zero = bool(old[0] == 0)
    points = old.double() if from_zero else torch.cat([old.new_zeros(1), old]).double()
    segments = count - from_zero
    least = int(bool((points.diff() > 0).all()))
    if segments < 1 or total < least * segments:
        raise NotApplicableError("the offsets cannot cut that size into segments")
    places = torch.linspace(0, len(points) - 1, segments + 1, dtype=torch.float64, device="cpu")
    lower = places.long().clamp(max=len(points) - 2)
    shares = torch.lerp(points[lower], points[lower + 1], places - lower) / points[-1]
    ends = (shares * (total - least * segments)).round().long() + least * torch.arange(segments + 1, device="cpu")
    return ends[0 if from_zero else 1 :].to(old.dtype)


def _folded(values: torch.Tensor, old: torch.Tensor, length: int, new_length: int) -> torch.Tensor:
    """Bring what points into an axis within its new length. A value far below zero, such as -100, marks padding."""
    top = new_length if old.max() == length else new_length - 1  # the whole length: these are lengths, not indices
    lowest = min(int(old.min().clamp(0, 1)), top)
    if top < 0:
        raise NotApplicableError("its indices would point into an empty axis")
    values = torch.where(values > top, lowest + (values - lowest) % (top - lowest + 1), values)
    return torch.where((values < -new_length) & (values >= -length), values % max(new_length, 1), values)


def _distinct(values: torch.Tensor, bound: int) -> torch.Tensor:
    """Replace each repeated value by one below the bound that is not in use."""
    unused = iter(sorted(set(range(bound)) - set(values.tolist())))
    seen: set[int] = set()
    result = []
    for value in values.tolist():
        result.append(next(unused) if value in seen else value)
        seen.add(value)
    return torch.tensor(result, dtype=values.dtype, device="cpu")


def kept_valid(name: str, old: torch.Tensor, new: torch.Tensor, before: Shapes, after: Shapes) -> torch.Tensor:
    """Return an integer tensor's new values so that they fit the new shapes as the old values fitted the old ones.

    Raises:
        NotApplicableError: No such values exist.
    """
    lengths, new_lengths = _other_axes(name, before), _other_axes(name, after)
    if split := _split_axis(name, old, before):
        axis, are_lengths = split
        if (len(new), new_lengths[axis]) == (len(old), lengths[axis]):
            return new
        if not are_lengths:
            return _segment_ends(old, len(new), new_lengths[axis])
        ends = torch.cat([old.new_zeros(1), old.cumsum(0).to(old.dtype)])
        return _segment_ends(ends, len(new) + 1, new_lengths[axis]).diff()
    if not new.numel():
        if is_sorted(old) and old[0] == 0 and new_lengths == lengths:
            raise NotApplicableError("its offsets would cover nothing")
        return new
    largest = int(old.max())
    holding = [axis for axis, length in lengths.items() if length >= largest]
    for axis in holding:
        if new_lengths[axis] < lengths[axis]:
            new = _folded(new, old, lengths[axis], new_lengths[axis])
    bound = min((new_lengths[axis] for axis in holding if lengths[axis] > largest), default=0)
    if old.dim() == 1 and old.unique().numel() == len(old) > 1 and len(new) <= bound:
        new = _distinct(new, bound)
    return new.sort().values if is_sorted(old) else new
