"""Asking the reference which axes it lets change, alone or together."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from npu_testkit._base.operands import tensors_in
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, Proceed
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.setting import NotApplicableError, Setting
from npu_testkit._probes.indices import Axis
from npu_testkit._probes.resizing import Dimension, resize
from npu_testkit._probes.roles import Roles
from npu_testkit._probes.safety import OverrunError, refuse_overruns, run_named
from npu_testkit._verdict.reference import Reference

Sizes = dict[Dimension, int]

_ATTEMPTS = 160  # forward passes of the reference
_DISTINCTIVE = 5  # a smaller number among the arguments is more likely an axis or a stride than a size
_CUT, _ODD = 32, 17
_LARGEST_RATIO = 16


def _refuse_resized_outputs(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """torch resizes an `out=` argument that does not fit, which a kernel need not do."""
    before = [(tensor, tensor.shape) for tensor in tensors_in(kwargs) if not tensor.is_nested and tensor.numel()]
    result = proceed(*args, **kwargs)
    if any(tensor.shape != shape for tensor, shape in before):
        raise NotApplicableError("an output argument has the wrong shape")
    return result


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


class DerivedSizes:
    """The sizes of a check that has no `inputs` function."""

    def __init__(self, reference: Reference, roles: Roles) -> None:
        self._reference, self._case, self._roles = reference, reference.case, roles
        self._attempts = 0
        self._cut: Sizes = {}
        case = self._case
        self._lengths = {
            (name, axis): tensor.shape[axis]
            for name in case.shared
            if name not in case.subject.resident and is_dense(tensor := case.inputs[name]) and tensor.numel()
            # The later axes of a convolution's weight are its window.
            for axis in range(tensor.dim() if name.startswith("argument") else min(tensor.dim(), 2))
        }

    @cached_property
    def dimensions(self) -> list[Dimension]:
        return run_named("sizes: finding the axes that may change", list, self._find())

    def size_in(self, case: Case, dimension: Dimension) -> int:
        name, axis = dimension.axes[0]
        return case.inputs[name].shape[axis] // dimension.multiples[0]

    def resize(self, case: Case, sizes: Mapping[Dimension, int]) -> Case:
        return resize(case, sizes, self._roles)

    def describe(self, case: Case, varied: list[Dimension]) -> str:
        """Name the first of the tensors with its shape; the others follow from it."""
        names = [name for dimension in varied for name, _ in dimension.axes]
        others = " (tied sizes with it)" if len(set(names)) > 1 else ""
        return f"{names[0]} of shape {tuple(case.inputs[names[0]].shape)}{others}"

    def _find(self) -> Iterator[Dimension]:
        """An axis that the reference does not let change is fixed. One with a role only follows others."""
        free = dict(self._lengths)
        # The longest first: once it is cut, the other attempts are cheap.
        for axis in sorted(free, key=lambda axis: (not axis[0].startswith("argument"), -free[axis])):
            if axis in free and axis[0] not in self._roles and (found := self._dimension_of(axis, free)):
                yield found
                free = {other: length for other, length in free.items() if other not in found.axes}
                if found.size > _CUT:
                    self._cut[found] = _CUT

    def _refusals(self, dimension: Dimension, size: int) -> list[Exception]:
        self._attempts += 1
        mode = Interceptor(_refuse_resized_outputs, refuse_overruns)
        setting = Setting({} if self._reference.has_native else self._reference.wide, context=lambda: mode)
        # The CPU's fused kernels take shapes that do not fit. The plain ones that stand in for them check.
        with optional_run() as errors, sdpa_kernel(SDPBackend.MATH), _without_onednn():
            if self._attempts > _ATTEMPTS:
                raise NotApplicableError
            Run(resize(self._case, {**self._cut, dimension: size}, self._roles), setting, on_device=False).forward()
        return errors

    def _dimension_of(self, axis: Axis, free: dict[Axis, int]) -> Dimension | None:
        length = free[axis]
        equal = list(self._options(self._ties(axis, [peer for peer in free if free[peer] == length]), free))
        tried = [(option, _CUT if length != _CUT and length > 8 else 16) for option in equal]
        tried += [(option, 2 * option.size) for option in self._options(self._ratios(axis, free), free)]
        tried += [(option, 2 * length) for option in (equal[0], equal[-1]) if length not in (8, 16)]
        for option, size in tried:
            if not self._refusals(option, size):
                # An operator that trusts its caller takes an operand that is too long, and overruns a short one.
                errors = self._refusals(option, option.size + 16 if size < option.size else max(option.size // 2, 1))
                if OverrunError not in map(type, errors) and (stepped := self._with_step(option)):
                    return stepped
        return None

    def _with_step(self, dimension: Dimension) -> Dimension | None:
        """Find the least number of which the size must be a multiple, as it must be of 2 for a split in halves."""
        steps = [step for step in range(1, 4 * _LARGEST_RATIO + 1) if dimension.size % step == 0]
        for step in steps[:6]:
            multiples = tuple(step * multiple for multiple in dimension.multiples)
            stepped = dataclasses.replace(dimension, size=dimension.size // step, multiples=multiples)
            # A smaller odd size too, for a reference that slices a table of fixed length.
            size = stepped.size
            odd = [_ODD + 2 * (size == _ODD), *[size - 1 - size % 2] * (3 < size < _ODD)]
            if not all(self._refusals(stepped, each) for each in odd):
                return stepped
        return None

    def _from_end(self, axis: Axis) -> int:
        return self._case.inputs[axis[0]].dim() - axis[1]

    def _ties(self, axis: Axis, peers: list[Axis]) -> Iterator[list[Axis]]:
        """Yield the sets of equally long axes that may have to change with this one, the likeliest first."""
        others = [peer for peer in peers if peer != axis]
        aligned = [peer for peer in others if self._from_end(peer) == self._from_end(axis)]
        # The reference may ignore what a kernel writes to, and broadcasts a length of 1 where a kernel need not.
        shape = self._case.inputs[axis[0]].shape
        twins = [peer for peer in aligned if self._lengths[axis] == 1 and self._case.inputs[peer[0]].shape == shape]
        written = [peer for peer in others if self._roles.get(peer[0]) in ("output", "scratch")]
        yield [axis, *twins, *([peer for peer in written if peer in aligned] or written[:1])]
        yield [axis, *aligned]
        yield [axis]
        yield [axis, *(peer for peer in others if peer[1] == axis[1] or self._case.inputs[peer[0]].dim() == 1)]
        yield from ([axis, peer] for peer in others[:6])
        yield [axis, *(peer for peer in others if peer[0].startswith("argument"))]
        yield [axis, *others]

    def _ratios(self, axis: Axis, free: dict[Axis, int]) -> Iterator[list[Axis]]:
        """Yield sets with an axis whose length is a multiple or a part of this one's, as a rotary table's is."""

        def is_related(peer: Axis) -> bool:
            short, long = sorted((free[axis], free[peer]))
            return peer != axis and short > 1 and long % short == 0 and long // short <= _LARGEST_RATIO

        related = list(filter(is_related, free))
        aligned = [peer for peer in related if self._from_end(peer) == self._from_end(axis)]
        by_length = ([peer for peer in related if free[peer] in (free[each], free[axis])] for each in related)
        for peers in (aligned, *by_length, *([peer] for peer in related[:4]), related):
            if any(free[peer] != free[axis] for peer in peers):
                yield [axis, *peers]

    def _options(self, ties: Iterator[list[Axis]], lengths: dict[Axis, int]) -> Iterator[Dimension]:
        options = []
        for axes in dict.fromkeys(tuple(dict.fromkeys(axes)) for axes in ties):
            size = math.gcd(*(lengths[axis] for axis in axes))
            options.append(Dimension(axes, size, tuple(lengths[axis] // size for axis in axes)))
        numbered = [dataclasses.replace(option, with_numbers=True) for option in options if option.size >= _DISTINCTIVE]
        if not numbered:
            yield from options
            return
        # A module keeps its sizes as attributes too, and its kernel may rely on them where the reference does not.
        handed = [option for option in options if all(name.startswith("argument") for name, _ in option.axes)]
        rest = [option for option in numbered if option.axes not in {each.axes for each in handed}]
        yield from dict.fromkeys([*handed, *rest, *numbered[:2], numbered[-1]])
