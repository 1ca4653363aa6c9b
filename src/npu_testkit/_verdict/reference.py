"""What the CPU says about a case: one run at the device's dtypes, and one in higher precision."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import torch

from npu_testkit._base.operands import HALVES, tensors_in
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host, same_bits
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import storage_key
from npu_testkit._execution.interception import Interceptor, Proceed
from npu_testkit._execution.precision import AS_FP32, WIDEST, Dtypes, lacks_kernel, widenings
from npu_testkit._execution.record import Record, Values
from npu_testkit._execution.running import Run, let_through, watch
from npu_testkit._execution.setting import Setting
from npu_testkit._execution.upstream import upstream_gradient
from npu_testkit._verdict.perturbation import in_backward
from npu_testkit._verdict.truth import find_truth


class Reference:
    """The reference's results for one case.

    Attributes:
        native: The run in the device's dtypes. It settles structure, dtypes and aliasing.
        best: The run in higher precision, or `native` if there is none. Its values, `expected`, are the truth.
        wide: The conversions of that run.
        has_native: The CPU has kernels for the device's dtypes. If not, `native` is `best`.
        changed: The inputs that the reference changes.
        draws: The reference draws random numbers.
        allocated: Device memory was allocated while the function under test ran as its own reference.
        usual: By label, `Value.usual` of each result of a probe.
    """

    def __init__(self, case: Case, setting: Setting | None = None) -> None:
        self.case, self.setting = case, setting or Setting()
        self.wide: Dtypes = {}
        self.usual: dict[str, float] = {}
        self.has_native, self.allocated = True, False
        conversions = widenings([*case.inputs.values(), *case.reference.tensors.values()])
        try:
            native = self._forward({})
        except RuntimeError as error:
            let_through(error)
            may_widen = lacks_kernel(error) and not case.is_test
            wide, self.wide = find_truth(conversions if may_widen else (), self._forward)
            if wide is None:
                raise
            native, self.has_native = wide, False
        self.native = self.best = native.record
        self.draws = case.random_state.host_drew()
        overflowed = case.extreme and not all(value.isfinite().all() for value in self.native.results.values())
        self.backward_applies = case.gradients and not case.is_test and not overflowed
        self.upstream = self.upstream_for(self.native)
        self.changed = list(native.finish().after)
        if case.is_test:  # only its results tell which dtypes it works in
            conversions = [AS_FP32 if HALVES & {each.dtype for each in self.native.results.values()} else WIDEST]
        best, wide_dtypes = find_truth(conversions if self.has_native else (), self._wide_run)
        if best is not None:
            self.best, self.wide = best, wide_dtypes
        if best is None or self.needs_native_gradients:
            self._backward(native)
            native.finish(self.changed)
        self.changed += [name for name in self.best.after if name not in self.changed]
        self.expected = self.best.values(self.before)

    @property
    def needs_native_gradients(self) -> bool:
        """A golden cannot make the run later, and some standards are stated against it."""
        labels = (f"gradient of {name}" for name in self.best.gradients)
        standards = map(self.case.rules.standard._at, labels)
        return self.case.is_recorded or any(each._needs_baseline or each._same_dtype for each in standards)

    @cached_property
    def before(self) -> Values:
        """The inputs that the reference changes, as they were."""
        return {name: on_host(self.case.inputs[name], copy=True) for name in self.changed}

    def dtype_of(self, path: str) -> torch.dtype:
        """Return the dtype that the device must give an output."""
        dtype = self.native.results[path].dtype
        given = (tensor.dtype for tensor in self.case.inputs.values() if not self.has_native)
        return next((narrow for narrow in given if self.wide.get(narrow) == dtype), dtype)

    @property
    def runs_own_backward(self) -> bool:
        """The function left a gradient on an input."""
        given = self.case.reference.tensors
        return any(
            not given[name].is_leaf or (before := given[name].grad) is None or not same_bits(gradient, before)
            for name, gradient in self.native.stored_gradients.items()
        )

    def upstream_for(self, record: Record) -> Values:
        case, upstream = self.case, {}
        for path, output in record.tensors.items() if self.backward_applies else ():
            if output.differentiable:
                shape, mask = record.results[path].shape, self.native.undefined.get(path)
                drawn = upstream_gradient(shape, self.dtype_of(path), case.seed, path, centred=case.is_recorded)
                upstream[path] = case.shape_upstream(drawn if mask is None else drawn.masked_fill(mask, 0)).contiguous()
        return upstream

    def _forward(self, dtypes: Dtypes) -> Run:
        run = Run(self.case, dataclasses.replace(self.setting, dtypes=dtypes), on_device=False)
        is_watched = self.case.is_same_code and not (dtypes or self.case.is_test or self.case.values)
        before = backend().allocations() if is_watched else None
        run.forward()
        self.allocated |= before is not None and before != backend().allocations()
        return run

    def _backward(self, run: Run) -> None:
        try:
            run.backward(self.upstream) if self.backward_applies else None
        except RuntimeError:
            if not returned_gradients(self.case)[0]:
                raise
            # The function ran its own backward pass, which freed the graph. What that left in `.grad` is compared.
            self.backward_applies = False
            self.upstream.clear()

    def _wide_run(self, dtypes: Dtypes) -> Record | None:
        run = self._forward(dtypes)
        if not _same_structure(run.record.results, self.native.results):
            return None
        self._backward(run)
        # An update may be too small to show in the device's dtype, and a backward pass may write too.
        return run.finish(self.changed)


def returned_gradients(case: Case) -> tuple[bool, list[str]]:
    """Return whether the reference runs a backward pass itself, and the outputs that come from one."""
    found: dict[object, torch.Tensor] = {}

    def follow(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = proceed(*args, **kwargs)
        if in_backward() or any(storage_key(operand) in found for operand in tensors_in(args)):
            found.update((storage_key(tensor), tensor) for tensor in tensors_in(result))
        return result

    outputs = run.outputs if (run := watch(case, Interceptor(follow), on_device=False)) else {}
    return bool(run and found), [path for path, output in outputs.items() if storage_key(output) in found]


def _same_structure(wide: Values, native: Values) -> bool:
    def widens(wider: torch.Tensor, narrow: torch.Tensor) -> bool:
        is_float = wider.is_floating_point() and narrow.is_floating_point()
        is_complex = wider.is_complex() and narrow.is_complex()
        return wider.dtype == narrow.dtype or ((is_float or is_complex) and wider.itemsize > narrow.itemsize)

    return wide.keys() == native.keys() and all(
        value.shape == native[path].shape and widens(value, native[path]) for path, value in wide.items()
    )
