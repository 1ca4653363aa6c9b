"""The same values with other strides and offsets: finds kernels that take every tensor for contiguous."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from npu_testkit._execution.bits import on_host
from npu_testkit._execution.setting import UPSTREAM, NotApplicableError, Placed, Setting
from npu_testkit._parity.probes.embedding import embed, row_major
from npu_testkit._parity.probes.variant import Subject, Variant

Layout = Callable[[Sequence[int]], tuple[list[int], int] | None]
"""Gives strides and an offset for a shape, or None if the shape has no such layout."""

_MISALIGNED = 3


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _swapped(shape: Sequence[int], first: int, second: int) -> tuple[list[int], int]:
    order = list(range(len(shape)))
    order[first], order[second] = second, first
    strides = row_major([shape[axis] for axis in order])
    return [strides[axis] for axis in order], 0


def _transposed(shape: Sequence[int]) -> tuple[list[int], int] | None:
    axes = _long_axes(shape)
    return _swapped(shape, *axes[-2:]) if len(axes) > 1 else None


def _permuted(shape: Sequence[int]) -> tuple[list[int], int] | None:
    """Rows stay dense, as in attention's (batch, heads, length, width) seen through a transpose."""
    axes = _long_axes(shape)
    return _swapped(shape, *axes[-3:-1]) if len(axes) > 2 else None


def _stepped(shape: Sequence[int]) -> tuple[list[int], int] | None:
    return ([2 * stride for stride in row_major(shape)], 0) if _long_axes(shape) else None


def _sliced(shape: Sequence[int]) -> tuple[list[int], int] | None:
    """Dense rows with gaps between them, as `x[..., :n]` has."""
    axes = _long_axes(shape)
    if len(axes) < 2:
        return None
    return row_major([size + _MISALIGNED * (axis == axes[-1]) for axis, size in enumerate(shape)]), 0


def _offset(shape: Sequence[int]) -> tuple[list[int], int]:
    return row_major(shape), _MISALIGNED


_LAYOUTS: dict[str, Layout] = {
    "transposed": _transposed,
    "permuted": _permuted,
    "stepped": _stepped,
    "sliced": _sliced,
    "at a storage offset": _offset,
}


def _place(layout: Layout, values: torch.Tensor, device: torch.device) -> Placed:
    if (found := layout(values.shape)) is None:
        raise NotApplicableError("the shape has no such layout")
    return embed(values, device, *found)


def repeat_first_slice(values: torch.Tensor) -> torch.Tensor:
    axes = _long_axes(values.shape)
    return values.narrow(axes[0], 0, 1).expand(values.shape) if axes else values


def _place_expanded(values: torch.Tensor, device: torch.device) -> Placed:
    axes = _long_axes(values.shape)
    if not axes:
        raise NotApplicableError("the shape has no such layout")
    first = values.narrow(axes[0], 0, 1)
    # The buffer has the full size, so that a kernel which ignores the strides reads sentinels and not foreign memory.
    placed = embed(first, device, row_major(values.shape), 0, room=values.numel())
    return placed._replace(tensor=placed.tensor.expand(values.shape).detach())


def probe(subject: Subject) -> Iterator[Variant]:
    case = subject.cheap_case
    for target, names in subject.targets.items():
        for label, layout in _LAYOUTS.items():
            if fitting := subject.fitting(names, lambda shape, layout=layout: layout(shape) is not None):  # type: ignore[misc]
                placements = dict.fromkeys(fitting, functools.partial(_place, layout))
                # One layout keeps the full size, since a kernel may have a path of its own for large inputs.
                sized = subject.case if layout is _transposed else case
                yield Variant(f"{target} {label}", sized, Setting(placements=placements), strided=True)
    for name in (*subject.arguments, UPSTREAM):
        if name not in subject.targets or not subject.fitting([name], lambda shape: bool(_long_axes(shape))):
            continue
        if name in subject.reference.changed:
            yield Variant(f"{name} expanded", case, skipped="the reference writes to it")
            continue
        if name == UPSTREAM:  # as `output.sum().backward()` sends
            expanded = case.with_values({}, shape_upstream=repeat_first_slice)
        else:
            expanded = case.with_values({name: repeat_first_slice(on_host(case.inputs[name])).contiguous()})
        yield Variant(
            f"{name} expanded", expanded, Setting(placements={name: _place_expanded}), strided=True, control=True
        )
