"""Changing the sizes of a case's tensors, with values like those that they have."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.sampling import sample
from npu_testkit._execution.setting import NotApplicableError
from npu_testkit._execution.upstream import seeded_generator
from npu_testkit._probes import indices
from npu_testkit._probes.indices import Axis
from npu_testkit._probes.roles import Roles

_SAMPLE = 4096
_FEW_LEVELS = 3
_MOST_GROWTH, _MOST_ELEMENTS = 4, 2**22


@dataclass(frozen=True)
class Dimension:
    """Axes that change together.

    Attributes:
        size: What is varied. The length of each axis is a fixed multiple of it.
        with_numbers: Numbers among the arguments and module attributes follow the axes.
        parameter: The parameter of the user's `inputs` function that sets it, if there is one.
    """

    axes: tuple[Axis, ...]
    size: int
    multiples: tuple[int, ...] = ()
    with_numbers: bool = False
    parameter: str = ""


class Sizing(Protocol):
    """A way to make a check's input in other sizes."""

    @property
    def dimensions(self) -> list[Dimension]: ...

    def size_in(self, case: Case, dimension: Dimension) -> int: ...

    def resize(self, case: Case, sizes: Mapping[Dimension, int]) -> Case:
        """Raises NotApplicableError if there is no valid input of these sizes."""
        ...

    def describe(self, case: Case, varied: list[Dimension]) -> str: ...


def refuse_huge_inputs(case: Case, sizes: Mapping[Dimension, int]) -> None:
    """A tensor with several tied axes grows by a power of the size. Raise NotApplicableError before it is made."""
    growth: dict[str, float] = {}
    for dimension, size in sizes.items():
        for name, _ in dimension.axes:
            growth[name] = growth.get(name, 1) * size / max(dimension.size, 1)
    for name, factor in growth.items():
        if factor > _MOST_GROWTH and factor * case.inputs[name].numel() > _MOST_ELEMENTS:
            raise NotApplicableError(f"{name} would be too large")


def resize(case: Case, sizes: Mapping[Dimension, int], roles: Roles) -> Case:
    """Return the case with these dimensions cut short or lengthened. Indices and offsets stay valid."""
    refuse_huge_inputs(case, sizes)
    before = {name: list(tensor.shape) for name, tensor in case.inputs.items() if is_dense(tensor)}
    after = {name: list(shape) for name, shape in before.items()}
    numbers = dict(case.numbers)
    for dimension, size in sizes.items():
        for (name, axis), multiple in zip(dimension.axes, dimension.multiples, strict=True):
            after[name][axis] = size * multiple
            if dimension.with_numbers:
                numbers[dimension.size * multiple] = size * multiple
    growth = max((math.prod(after[name]) / max(math.prod(before[name]), 1) for name in before), default=1)
    values = {}
    for name, shape in after.items():
        role, given = roles.get(name), case.inputs[name]
        if role == "scratch" and shape and math.prod(shape) < growth * given.numel() and shape == before[name]:
            shape[0] = math.ceil(shape[0] * growth)  # the kernel may need room in proportion
        is_index = given.dtype in indices.INDEX_DTYPES and given.numel() and not role and name in case.shared
        if shape == before[name] and not (is_index and name not in case.subject.resident):
            continue
        old = on_host(given)
        new = _repeated(old, shape) if role else _resized(old, shape, case.seed, name)
        if is_index:
            new = indices.kept_valid(name, old, new, before, after)
        elif not role and indices.is_sorted(old) and len(old) > 3:
            new = new.sort().values
        if shape != before[name] or not torch.equal(new, old):
            values[name] = new
    return case.with_values(values, numbers=numbers)


def _repeated(values: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Cut or repeat whole slices, so that no value is invented."""
    for axis, length in enumerate(shape):
        if length != values.shape[axis]:
            values = values.index_select(axis, torch.arange(length, device="cpu") % values.shape[axis])
    return values


def _resized(values: torch.Tensor, shape: list[int], seed: int, name: str) -> torch.Tensor:
    kept = tuple(slice(min(old, new)) for old, new in zip(values.shape, shape, strict=True))
    if list(values[kept].shape) == shape:
        return values[kept].clone(memory_format=torch.contiguous_format)
    generator = seeded_generator(seed, f"resize {name}")
    pool = sample(values, _SAMPLE)
    levels = torch.from_numpy(np.sort(pool.double().numpy())) if pool.is_floating_point() else None
    if levels is not None and levels.diff().count_nonzero() >= _FEW_LEVELS and levels.isfinite().all():
        # Between neighbours: within the input's range, and without the ties that repeating values would make.
        lower = torch.randint(len(levels) - 1, shape, generator=generator, device="cpu")
        share = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        grown = torch.lerp(levels[lower], levels[lower + 1], share).to(values.dtype)
    else:
        grown = pool[torch.randint(len(pool), shape, generator=generator, device="cpu")]
    grown[kept] = values[kept]
    return grown
