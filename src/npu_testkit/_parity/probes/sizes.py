"""Sizes 0 and 1, and one either side of a block: finds empty inputs refused, axes squeezed and tails dropped."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.setting import UPSTREAM, Setting
from npu_testkit._layout.ids import Format
from npu_testkit._parity.probes import formats, memory
from npu_testkit._parity.probes.resizing import Dimension, resize
from npu_testkit._parity.probes.values import free_of_nan
from npu_testkit._parity.probes.variant import LARGE, Subject, Variant

_SIZES = (0, 1, 15, 17, 31, 33)
_CROSSED = (1, 17)
_CUT = 32  # the other dimensions of a large input, while one is varied


def describe_shapes(case: Case, names: list[str]) -> str:
    """Name the first of the tensors with its shape; the others follow from it."""
    others = " (tied sizes with it)" if len(set(names)) > 1 else ""
    return f"{names[0]} of shape {tuple(case.inputs[names[0]].shape)}{others}"


def _crossed(subject: Subject, case: Case, description: str) -> Iterator[Variant]:
    """Some faults need a size and something else: garbage beyond a tail, or a blocked format with a single row."""
    names = [name for names in subject.targets.values() for name in names]
    if "memory" in subject.probes:
        placements = dict.fromkeys(names, memory.guarded(finite=False, before=0))
        setting = Setting(placements=placements, context=functools.partial(memory.Poison, finite=False))
        yield Variant(
            f"{description}, with NaN beyond each input and in fresh allocations", case, setting, strided=True
        )
    if "formats" in subject.probes and backend().has_formats:
        nz = Format.FRACTAL_NZ
        for target, members in subject.targets.items():
            fitting = [name for name in members if name != UPSTREAM and formats.suits(nz, case.inputs[name].shape)]
            if fitting:
                setting = Setting(placements=dict.fromkeys(fitting, formats.placement(nz)))
                yield Variant(f"{description}, with {target} in format {nz}", case, setting, aliasing=False)


def _base(subject: Subject, varied: Dimension) -> dict[Dimension, int]:
    if max(tensor.numel() for tensor in subject.case.inputs.values()) <= LARGE:
        return {}
    return {other: _CUT for other in subject.dimensions if other != varied and other.size > _CUT}


def probe(subject: Subject) -> Iterator[Variant]:
    free = {axis for dimension in subject.dimensions for axis in dimension.axes}
    for name in subject.arguments:
        for axis in range(subject.case.inputs[name].dim()):
            if (name, axis) not in free:
                yield Variant(f"axis {axis} of {name}", subject.case, skipped="the reference takes no other size")
    for dimension in subject.dimensions:
        for size in _SIZES:
            case = resize(subject.case, {**_base(subject, dimension), dimension: size})
            if not size:  # the mean of nothing is undefined
                case = case.with_values({}, undefined=free_of_nan)
            description = describe_shapes(case, [name for name, _ in dimension.axes]) + (", empty" if not size else "")
            if size != dimension.size:
                yield Variant(description, case)
            if size in _CROSSED:
                yield from _crossed(subject, case, description)
