"""The same values with other strides and offsets: finds kernels that take every tensor for contiguous."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from npu_testkit._execution.bits import on_host
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.setting import UPSTREAM, NotApplicableError, Placed, Setting
from npu_testkit._probes import indices
from npu_testkit._probes.embedding import embed, row_major
from npu_testkit._probes.safety import refuse_racing_writes
from npu_testkit._probes.variant import Subject, Variant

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


def _written(subject: Subject) -> set[str]:
    """Return the inputs that the reference writes to, even if it leaves their values as they were."""
    placed: dict[str, tuple[torch.Tensor, int]] = {}

    def place(name: str, values: torch.Tensor, device: torch.device) -> Placed:
        tensor = values.clone()
        placed[name] = tensor, tensor._version
        return Placed(tensor)

    if not subject.case.is_recorded:
        with optional_run():
            placements = {name: functools.partial(place, name) for name in subject.arguments}
            Run(subject.cheap_case, Setting(placements=placements), on_device=False).forward()
    return {*subject.reference.changed, *(name for name, (tensor, was) in placed.items() if tensor._version != was)}


def _expanded(subject: Subject) -> Iterator[Variant]:
    case, written = subject.cheap_case, _written(subject)
    for name in subject.targets:
        if not (name.startswith(("argument", UPSTREAM)) and subject.fitting([name], lambda x: bool(_long_axes(x)))):
            continue
        expanded, skipped, is_index = case, "", False
        if name == UPSTREAM:  # as `output.sum().backward()` sends
            expanded = case.with_values({}, shape_upstream=repeat_first_slice)
        elif name in written or subject.roles.get(name) == "output":
            skipped = "the call writes to it"
        elif name in subject.roles:
            skipped = "its values are fixed"
        else:
            values = on_host(case.inputs[name])
            expanded = case.with_values({name: repeat_first_slice(values).contiguous()})
            is_index = values.dtype in indices.INDEX_DTYPES
            if values.dim() == 1 and indices.may_point_into(values, subject.float_lengths):
                skipped = "it may hold offsets or distinct indices"
        setting, rules = Setting(placements={name: _place_expanded}), (refuse_racing_writes,) * is_index
        yield Variant("expanded", f"{name} expanded", expanded, setting, rules, control=True, skipped=skipped)


def probe(subject: Subject) -> Iterator[Variant]:
    for target, names in subject.targets.items():
        for label, layout in _LAYOUTS.items():
            if fitting := subject.fitting(names, lambda shape, layout=layout: layout(shape) is not None):  # type: ignore[misc]
                setting = Setting(placements=dict.fromkeys(fitting, functools.partial(_place, layout)))
                # One variant keeps the full size, since a kernel may have a path of its own for large inputs.
                is_whole = layout is _transposed and target == next(iter(subject.targets))
                case = subject.case if is_whole else subject.cheap_case
                yield Variant(label.split()[-1], f"{target} {label}", case, setting)
    yield from _expanded(subject)
