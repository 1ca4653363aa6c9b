"""Other sizes: finds empty inputs refused, axes squeezed, tails dropped, and work that no core picks up."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from npu_testkit._base import chips
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.setting import NotApplicableError
from npu_testkit._layout.ids import Format
from npu_testkit._probes import formats, indices, launch_sizes, memory
from npu_testkit._probes.resizing import Dimension
from npu_testkit._probes.safety import Budget, refuse_racing_writes
from npu_testkit._probes.values import undefined_if_nan
from npu_testkit._probes.variant import LARGE, Subject, Variant

# 192 is a multiple of every block, is no power of two, and is more than any chip has cores.
_SIZES = {0: "empty", 1: "one", 15: "unaligned", 17: "unaligned", 31: "unaligned", 33: "unaligned", 192: "aligned"}
_CROSSED = (1, 17)
_CUT = 32  # the other dimensions of a large input, while one is varied
_CORES = 48  # at the least, so that most chips get the same variants
_TILE = 8192  # elements
_ROWS_PER_CORE = 8
_FEW, _MOST_ROWS = 3, 513


def _batch(subject: Subject) -> list[Dimension]:
    """Return the dimensions that count the rows of the first argument that has a batch: those that may be 0."""
    case = subject.case
    pointers = [case.inputs[name] for name in subject.placeable if case.inputs[name].dtype in indices.INDEX_DTYPES]

    def counts_rows(dimension: Dimension) -> bool:
        # A table that is looked up by an index, such as an embedding's, is never empty.
        own = {id(case.inputs[name]) for name, _ in dimension.axes}
        others = (tensor.cpu() for tensor in pointers if id(tensor) not in own and not dimension.parameter)
        is_table = any(indices.may_point_into(tensor, [dimension.size - 1]) for tensor in others)
        is_leading = all(name.startswith("argument") and not axis for name, axis in dimension.axes)
        return is_leading and not dimension.with_numbers and not is_table

    candidates = list(filter(counts_rows, subject.sizing.dimensions))
    for name in subject.arguments:
        if found := [dimension for dimension in candidates if (name, 0) in dimension.axes]:
            return found
    return []


def _variant(subject: Subject, kind: str, sizes: dict[Dimension, int], base: dict[Dimension, int]) -> Variant:
    suffix = ", empty" if kind == "empty" else ""
    try:
        case = subject.sizing.resize(subject.case, {**base, **sizes})
    except NotApplicableError as reason:
        asked = (f"{_name(each)}={size}" for each, size in sizes.items())
        text = f"inputs({', '.join(asked)})" if next(iter(sizes)).parameter else ", ".join(asked)
        return Variant(kind, text + suffix, subject.case, skipped=str(reason))
    description = subject.sizing.describe(case, list(sizes)) + suffix
    if kind == "empty":  # the mean of nothing is undefined
        case = case.with_values({}, undefined=undefined_if_nan)
    has_indices = any(tensor.dtype in indices.INDEX_DTYPES for tensor in case.values.values())
    rules = (Budget(),) * (kind in ("aligned", "large", "blocks")) + (refuse_racing_writes,) * has_indices
    return Variant(kind, description, case, rules=rules)


def _crossed(subject: Subject, sized: Variant) -> Iterator[Variant]:
    """Some faults need a size and something else: garbage beyond a tail, or a blocked format with a single row."""
    case, nz = sized.case, Format.FRACTAL_NZ

    def cross(other: Variant, crossed: str, joint: str = "with") -> Variant:
        return dataclasses.replace(
            other,
            kind=sized.kind,
            description=f"{sized.description}, {joint} {other.description}",
            rules=sized.rules,
            crossed=crossed,
            on_request=crossed.partition(":")[0] not in subject.probes,
        )

    yield cross(memory.around_everything(subject, case), "memory: allocations")
    if subject.launches.kernels:  # the plain input may fill its blocks
        yield from (cross(lanes, "memory: lanes", "and") for lanes in memory.undefined_lanes(case))
    for target, members in subject.targets.items() if backend().has_formats else ():
        if fitting := [name for name in members if name in case.inputs and formats.suits(nz, case.inputs[name].shape)]:
            yield cross(formats.variant(target, case, fitting, nz), "formats: internal")


def _elements(case: Case, names: list[str]) -> int:
    return max((case.inputs[name].numel() for name in names), default=0)


def _beyond_the_cores(subject: Subject, batch: list[Dimension]) -> Iterator[Variant]:
    """More rows than cores, and then more elements than each core's tile holds. Neither divides evenly."""
    chip = chips.identify(backend().info.name)
    cores, case = max(_CORES, chip.vector_cores if chip else 0), subject.case
    for dimension in batch[:1]:
        if dimension.size <= cores:
            yield _variant(subject, "large", {dimension: 2 * cores + 5}, _base(subject, dimension))
    names = [
        name
        for name in subject.arguments
        if any(name == axis[0] for each in subject.sizing.dimensions for axis in each.axes)
    ]
    if not names or (shortfall := (cores * _TILE + 1) / _elements(case, names)) <= 1:
        return
    largest = max(names, key=lambda name: case.inputs[name].numel())
    growing = [each for each in subject.sizing.dimensions if any(name == largest for name, _ in each.axes)]
    growing.sort(key=lambda each: (each not in batch[:1], -max(axis for name, axis in each.axes if name == largest)))
    sizes = {}
    for dimension in growing[:2]:
        power = sum(name == largest for name, _ in dimension.axes)
        size = math.ceil(dimension.size * shortfall ** (1 / power)) | 1
        if dimension is not growing[:2][-1]:
            size = max(min(size, _ROWS_PER_CORE * cores + 13), dimension.size)
        if shortfall > 1 and size > dimension.size:
            sizes[dimension] = size
            shortfall /= (size / dimension.size) ** power
    yield (variant := _variant(subject, "large", sizes, {}))
    if variant.skipped and growing[0].parameter:  # the function may take only aligned sizes
        yield _variant(subject, "large", {each: 1 << size.bit_length() for each, size in sizes.items()}, {})


def _base(subject: Subject, varied: Dimension) -> dict[Dimension, int]:
    if _elements(subject.case, subject.placeable) <= LARGE:
        return {}
    return {other: _CUT for other in subject.sizing.dimensions if other != varied and other.size > _CUT}


def _coarser_sizes(dimension: Dimension, size: int) -> Iterator[int]:
    """An `inputs` function may take only multiples of some number. Yield an odd multiple of each that it might be."""
    for step in range(2, min(dimension.size, _TILE) + 1) if dimension.parameter and size else ():
        if dimension.size % step == 0:
            yield step * (max(-(-size // step), 3) | 1 if size > 1 else 1)


def _of_the_launch(subject: Subject, dimension: Dimension, tried: set[int]) -> Iterator[Variant]:
    others = (each for each in subject.sizing.dimensions if each != dimension and not each.parameter)
    few = {each: _FEW for each in others if each.size > _FEW and each in _batch(subject)}
    is_row = any(axis == subject.case.inputs[name].dim() - 1 for name, axis in dimension.axes)
    for asked in launch_sizes.past_the_blocks(subject, dimension):
        if asked in tried or (asked > _MOST_ROWS and not is_row):
            continue
        sizes = (asked, *_coarser_sizes(dimension, asked))
        variants = (_variant(subject, "blocks", {dimension: size}, _base(subject, dimension) | few) for size in sizes)
        yield from itertools.islice((variant for variant in variants if not variant.skipped), 1)
    if dimension in _batch(subject) or not is_row:
        trial = functools.partial(launch_sizes.outgrown_grid, subject, dimension)
        yield Variant("grid", f"{_name(dimension)} as large as in production (a dry run)", subject.case, trial=trial)


def _name(dimension: Dimension) -> str:
    return dimension.parameter or f"axis {dimension.axes[0][1]} of {dimension.axes[0][0]}"


def probe(subject: Subject) -> Iterator[Variant]:
    dimensions, batch = subject.sizing.dimensions, _batch(subject)
    free = {axis for dimension in dimensions for axis in dimension.axes}
    for name in () if any(dimension.parameter for dimension in dimensions) else subject.arguments:
        for axis in range(subject.case.inputs[name].dim()):
            if (name, axis) not in free:
                yield Variant("", f"axis {axis} of {name}", subject.case, skipped="the reference takes no other size")
    for dimension in dimensions:
        tried = {dimension.size}
        for asked, kind in _SIZES.items():
            for size in (asked, *_coarser_sizes(dimension, asked)):
                variant = _variant(subject, kind, {dimension: size}, _base(subject, dimension))
                if size not in tried and (size == asked or not variant.skipped):
                    yield dataclasses.replace(variant, on_request=not size and dimension not in batch)
                    tried.add(size)
                if not variant.skipped:
                    yield from _crossed(subject, variant) if asked in _CROSSED else ()
                    break
        if subject.launches.kernels and dimension.axes:
            yield from _of_the_launch(subject, dimension, tried)
    yield from _beyond_the_cores(subject, batch)
