"""Lining up the leaves of two nested structures."""

from __future__ import annotations

import difflib
import reprlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, MappingView, Set, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from npu_testkit._base import walker
from npu_testkit._compare import arrays, dtypes, sparse
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import DType
from npu_testkit._compare.message import differ
from npu_testkit._compare.result import LeafComparison

PLAIN_TYPES = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
"""Types for which equality leaves no question open."""

_LONG_LIST = 32  # a longer list of numbers is compared as one array
_MOST_DIMENSIONS = 32
_DIFF_LINES = 12

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


@dataclass(slots=True)
class Pair:
    """Two arrays to be judged against each other, and optionally a baseline for the second.

    Attributes:
        sources: The values as the user gave them.
        support: Where the elements lie, if they are only the stored ones of two sparse tensors.
        measure: Whether the share of the limit that a pass used is wanted. A verdict alone can be had faster.
    """

    actual: Array
    expected: Array
    baseline: Array | None = None
    path: str = ""
    names: tuple[str, str] = ("actual", "expected")
    sources: tuple[object, object] = (None, None)
    support: sparse.Support | None = None
    measure: bool = True

    @property
    def size(self) -> int:
        return self.actual.size

    @property
    def dtype(self) -> DType:
        """The dtype that sets the tolerance: the first side's, unless that is a Python number."""
        first, second = self.actual, self.expected
        if first.literal and not (second.literal and first.dtype.inexact):
            return second.dtype
        return first.dtype

    def index_of(self, position: int) -> tuple[int, ...]:
        index = tuple(int(i) for i in np.unravel_index(position, self.actual.shape))
        return self.support.index_of(index) if self.support else index


@dataclass(frozen=True)
class Pairing:
    """Walks two structures side by side.

    Attributes:
        names: What messages call the two sides.
        exact_structure: Whether order in OrderedDicts, and sparse or quantized storage, must agree too.
        rows_adapt: Whether ndarrays in a list that faces an array count as Python numbers, whatever their dtype.
    """

    names: tuple[str, str]
    exact_structure: bool = False
    rows_adapt: bool = False

    def walk(
        self, first: Any, second: Any, baseline: Any, path: str, above: tuple[walker.Ancestors, ...] = ((), ())
    ) -> Iterator[Pair | LeafComparison]:
        """Yield a Pair for each two arrays, and a finished result for anything else."""
        if type(first) in PLAIN_TYPES and type(first) is type(second) and first == second:
            yield LeafComparison(path, True)
            return
        if _are_long_lists_of_numbers(first, second):
            lists = [arrays.from_numbers(list(side), (len(side),)) for side in (first, second)]
            yield Pair(lists[0], lists[1], _baseline_array(baseline, lists[1], path), path, self.names)
            return
        sides = [_unwrapped(first, path), _unwrapped(second, path)]
        if self.exact_structure and all(isinstance(side, torch.Tensor) for side in sides):
            storage = [_storage_kind(side) for side in sides]
            if storage[0] != storage[1]:
                yield LeafComparison(path, False, differ("storage differs", self.names, *storage))
                return
            if storage[0] == "quantized":
                sides = [_quantized_parts(side) for side in sides]
        first, second = sides
        if sparse.too_large_to_densify(first, second) and baseline is None:
            support = sparse.Support(first, second)
            values = [arrays.as_array(part) for part in support.values]
            assert values[0] and values[1]
            yield Pair(values[0], values[1], None, path, self.names, (first, second), support)
            return
        left, right = arrays.as_array(first), arrays.as_array(second)
        sources = (first, second) if left and right else (None, None)
        if left and left.shape and not right:
            right = _from_sequence(second, self.rows_adapt)
        elif right and right.shape and not left:
            left = _from_sequence(first, self.rows_adapt)
        if left and right:
            yield Pair(left, right, _baseline_array(baseline, right, path), path, self.names, sources)
        else:
            yield from self._walk_containers(first, second, baseline, path, above)

    def _walk_containers(
        self, first: Any, second: Any, baseline: Any, path: str, above: tuple[walker.Ancestors, ...]
    ) -> Iterator[Pair | LeafComparison]:
        kinds = _container_kind(first), _container_kind(second)
        if kinds[0] is None or kinds[0] != kinds[1]:
            yield self._compare_objects(first, second, path)
            return
        above = walker.descend(first, path, above[0]), walker.descend(second, path, above[1])
        left, right = _children(first), _children(second)
        baselines = dict.fromkeys(right) if baseline is None else _baseline_children(baseline, right, path)
        if problem := self._structure_problem(first, second, left, right):
            yield LeafComparison(path, False, problem)
        for key, child in left.items():
            if key in right:
                yield from self.walk(child, right[key], baselines[key], path + walker.step(first, key), above)

    def _structure_problem(self, first: Any, second: Any, left: dict[Any, Any], right: dict[Any, Any]) -> str:
        if left.keys() != right.keys():
            if _container_kind(first) == "sequence":
                return differ("lengths differ", self.names, len(left), len(right))
            only = [key for key in left if key not in right], [key for key in right if key not in left]
            sides = [
                f"only {name} has {_brief.repr(keys)}" for name, keys in zip(self.names, only, strict=True) if keys
            ]
            return f"keys differ: {'; '.join(sides)}"
        if not self.exact_structure:
            return ""
        if isinstance(first, OrderedDict) and isinstance(second, OrderedDict) and list(left) != list(right):
            return differ("key order differs", self.names, _brief.repr(list(left)), _brief.repr(list(right)))
        all_mappings = isinstance(first, Mapping) and isinstance(second, Mapping)
        if _container_kind(first) == "mapping" and not all_mappings and type(first) is not type(second):
            return differ("types differ", self.names, type(first).__name__, type(second).__name__)
        return ""

    def _compare_objects(self, first: Any, second: Any, path: str) -> LeafComparison:
        if _is_array(first) or _is_array(second):
            return LeafComparison(path, False, differ("types differ", self.names, _describe(first), _describe(second)))
        try:
            if first is second or first == second:
                return LeafComparison(path, True)
        except (RuntimeError, ValueError) as error:
            raise TypeError(f"cannot compare the {type(first).__name__} at {path or 'the top'}: {error}") from error
        problem = differ("values differ", self.names, _describe(first), _describe(second))
        return LeafComparison(path, False, problem, notes=self._explain_objects(first, second))

    def _explain_objects(self, first: Any, second: Any) -> tuple[str, ...]:
        if isinstance(first, str) and isinstance(second, str):
            if max(len(first), len(second)) < _brief.maxstring and "\n" not in first + second:
                return ()
            at = next((i for i, (x, y) in enumerate(zip(first, second, strict=False)) if x != y), None)
            at = min(len(first), len(second)) if at is None else at
            start = max(first.rfind("\n", 0, at) + 1, at - 30)
            near = [text[start : start + 2000].splitlines() for text in (first, second)]
            lines = [line[:100] for line in difflib.unified_diff(near[0], near[1], lineterm="", n=1)][3:]
            return f"they first differ at character {at}", *lines[:_DIFF_LINES]
        if isinstance(first, Set) and isinstance(second, Set):
            only = zip(self.names, (first - second, second - first), strict=True)
            return tuple(f"only {name} has {_brief.repr(set(items))}" for name, items in only if items)
        return ()


def _unwrapped(value: Any, path: str) -> Any:
    """Turn what is not one block of numbers into a container, and refuse what has no values."""
    if isinstance(value, torch.Tensor):
        arrays.require_data(value, path)
        return list(value.unbind()) if value.is_nested else value
    if isinstance(value, np.ma.MaskedArray):
        return {"mask": np.ma.getmaskarray(value), "data": value.filled(0)} if value.mask.any() else value.data
    if isinstance(value, (np.ndarray, np.generic)) and dtypes.of_numpy(value.dtype) is None:
        return value.tolist()
    if isinstance(value, Iterator):
        raise TypeError(f"cannot compare a {type(value).__name__}, which reading would use up; pass list(...) of it")
    return value


def _are_long_lists_of_numbers(first: Any, second: Any) -> bool:
    if type(first) not in (list, tuple) or type(second) not in (list, tuple):
        return False
    return len(first) == len(second) > _LONG_LIST and {*map(type, first), *map(type, second)} in ({int}, {float})


def _is_array(value: object) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray))


def _is_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and not value.dim())


def _container_kind(value: Any) -> str | None:
    if isinstance(value, Mapping) or walker.is_record(value):
        return "mapping"
    if _is_array(value):
        return "sequence" if value.ndim else None
    if isinstance(value, (str, bytes, bytearray, type, Set)) and not isinstance(value, MappingView):
        return None
    if not (isinstance(value, Sized) and isinstance(value, Iterable)):
        return None
    # Such as ParameterDict: iterating over it would compare its keys alone.
    return "mapping" if hasattr(value, "items") and hasattr(value, "keys") else "sequence"


def _children(value: Any) -> dict[Any, Any]:
    held = walker.children(value)
    if held is None:
        return dict(value.items()) if _container_kind(value) == "mapping" else dict(enumerate(value))
    return held


def _from_sequence(value: Any, rows_adapt: bool = False) -> Array | None:
    """Return a regular nest of Python numbers as an array; None if it is ragged or holds anything else."""
    level, shape, seen = [value], list[int](), set[int]()
    while level and not arrays.is_number(level[0]):
        if len(shape) == _MOST_DIMENSIONS or not all(isinstance(item, (list, tuple, range)) for item in level):
            return None
        if len({len(item) for item in level}) > 1:
            return None
        if not seen.isdisjoint(map(id, level)):  # ragged or self-referring: the walk will tell which
            return None
        seen.update(map(id, level))
        shape.append(len(level[0]))
        level = [inner for item in level for inner in item]
        if rows_adapt and level and _is_array(level[0]):
            level = [item.tolist() if _is_numbers(item) else item for item in level]
    return arrays.from_numbers(level, tuple(shape)) if all(map(arrays.is_number, level)) else None


def _baseline_array(baseline: Any, expected: Array, path: str) -> Array | None:
    if baseline is None:
        return None
    baseline = _unwrapped(baseline, path)
    array = arrays.as_array(baseline) or _from_sequence(baseline)
    if array is None or array.shape != expected.shape:
        wanted = f"an array of shape {expected.shape}"
        raise ValueError(f"baseline{path} is {_describe(baseline)}, but expected{path} is {wanted}")
    return array


def _baseline_children(baseline: Any, expected: dict[Any, Any], path: str) -> dict[Any, Any]:
    baseline = _unwrapped(baseline, path)
    held = _children(baseline) if _container_kind(baseline) else None
    if held is None or held.keys() != expected.keys():
        raise ValueError(f"baseline{path} must have the same structure as expected{path}, not {_describe(baseline)}")
    return held


def _storage_kind(tensor: torch.Tensor) -> str:
    return "quantized" if tensor.is_quantized else "sparse" if sparse.is_sparse(tensor) else "dense"


def _quantized_parts(tensor: torch.Tensor) -> dict[str, object]:
    parts: dict[str, object] = {"dtype": tensor.dtype, "qscheme": tensor.qscheme(), "int_repr": tensor.int_repr()}
    if parts["qscheme"] == torch.per_tensor_affine:
        return {**parts, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    scales, zero_points = tensor.q_per_channel_scales().tolist(), tensor.q_per_channel_zero_points().tolist()
    return {**parts, "scale": scales, "zero_point": zero_points, "axis": str(tensor.q_per_channel_axis())}


def _describe(value: Any) -> str:
    if _is_array(value):
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    if _container_kind(value) and isinstance(value, Sized):
        return f"{type(value).__name__} of length {len(value)}"
    return _brief.repr(value)
