"""Calls that Ascend accepts and the CPU refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._base.operands import HALVES, map_tensors, tensors_in
from npu_testkit._sim.limits import kinds
from npu_testkit._sim.rules import precision
from npu_testkit._sim.signature import Arguments, Signature, Step

Adaptation = Callable[[Signature, Step, Arguments, Exception], Step | None]
"""Looks at a call that the CPU refused; returns another way to run it, if Ascend would have accepted it."""

_INDEX_NAMES = frozenset({"index", "indices", "target", "targets", "offsets", "sorter"})


def _deliver(signature: Signature, given: Arguments, result: torch.Tensor) -> torch.Tensor:
    """Give a result the input's dtype, or write it where the overload writes."""
    if not signature.written:
        return result.to(given["self"].dtype)
    target: torch.Tensor = given[signature.written[0]]
    return target.resize_(result.shape).copy_(result)


def _int32_indices(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    names = [name for name in signature.inputs if name in _INDEX_NAMES]
    if not any(tensor.dtype == torch.int32 for tensor in tensors_in(*map(arguments.get, names))):
        return None

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.long() if tensor.dtype == torch.int32 else tensor

    return lambda given: step(given | {name: map_tensors(widen, given[name]) for name in names if name in given})


def _int32_classes(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    """Ascend's one_hot answers in the dtype of its input."""
    if signature.name != "one_hot" or arguments["self"].dtype != torch.int32:
        return None
    return lambda given: step(given | {"self": given["self"].long()}).int()


def _integers_as_floats(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    """These kernels take integers on Ascend, and answer in their dtype."""
    if signature.family not in ("histc", "hardsigmoid") or arguments["self"].dtype not in kinds.INTEGERS:
        return None

    def run(given: Arguments) -> Any:
        return _deliver(signature, given, step(given | {name: given[name].double() for name in signature.tensors}))

    return run


def _complex_norms(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    """A card's norm of complex numbers has a complex dtype, and torch's formulas go on to compare such norms."""
    norms = arguments.get("self")
    if signature.written or not (isinstance(norms, torch.Tensor) and norms.is_complex()) or norms.imag.any():
        return None
    if not ("complex" in str(error).lower() and (norms.real >= 0).all()):
        return None
    return lambda given: map_tensors(
        lambda each: each.to(norms.dtype) if each.is_floating_point() else each, step(given | {"self": norms.real})
    )


def _bool_quotient(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    """Triton-Ascend's tests floor-divide bools on cards."""
    operands = tensors_in(*arguments.values())
    if signature.name != "floor_divide" or [tensor.dtype for tensor in operands] != [torch.bool] * 2:
        return None
    return lambda given: given["self"] & given["other"]


def _renorm_by_count(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    """Ascend's renorm takes p=0, for which the norm is the number of nonzero elements."""
    if signature.family != "renorm" or arguments["p"] != 0 or arguments["self"].dim() < 2:
        return None

    def run(given: Arguments) -> Any:
        values, limit = given["self"], given["maxnorm"]
        others = [dim for dim in range(values.dim()) if dim != given["dim"] % values.dim()]
        counts = (values != 0).sum(others, keepdim=True)
        return _deliver(signature, given, values * torch.where(counts > limit, limit / (counts + 1e-7), 1))

    return run


def _no_16_bit_kernel(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    halves = [t.dtype for t in tensors_in(*arguments.values()) if t.dtype in HALVES]
    halves += [arguments["dtype"]] if arguments.get("dtype") in HALVES else []
    if not halves or not any(f"not implemented for '{name}'" in str(error) for name in ("Half", "BFloat16")):
        return None
    return lambda given: precision.run_widened(signature, step, given, halves[0])


def _half_to_float(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    if arguments.get("half_to_float"):
        return lambda given: step(given | {"self": given["self"].float(), "half_to_float": False})
    if arguments.get("input_dtype") in HALVES:
        return lambda given: precision.run_widened(signature, step, given, given["input_dtype"])
    return None


def _mixed_matrix_dtypes(signature: Signature, step: Step, arguments: Arguments, error: Exception) -> Step | None:
    """A matrix product promotes its operands, and gives its result the dtype of the first one, which may be a bias."""
    if signature.family not in operators.MATRIX_PRODUCTS:
        return None
    dtypes = {tensor.dtype for tensor in tensors_in(*arguments.values())}
    if len(dtypes) == 1 or not dtypes <= {torch.float32, *HALVES}:
        return None
    return lambda given: precision.run_widened(signature, step, given, given[signature.inputs[0]].dtype)


_ADAPTATIONS: tuple[Adaptation, ...] = (
    _half_to_float,
    _int32_indices,
    _int32_classes,
    _integers_as_floats,
    _complex_norms,
    _bool_quotient,
    _renorm_by_count,
    _no_16_bit_kernel,
    _mixed_matrix_dtypes,
)


def accept_what_ascend_accepts(signature: Signature, step: Step) -> Step:
    """Retry a refused call in the form that the CPU takes. If nothing helps, the first error stands."""
    if precision.runs_as_on_the_cpu(signature):
        return step

    def run(arguments: Arguments, remaining: tuple[Adaptation, ...] = _ADAPTATIONS) -> Any:
        try:
            return step(arguments)
        except (RuntimeError, IndexError) as error:
            for adaptation in remaining:
                others = tuple(other for other in remaining if other is not adaptation)
                adapted = adaptation(signature, lambda given, others=others: run(given, others), arguments, error)  # type: ignore[misc]
                if adapted is not None:
                    return adapted(arguments)
            raise

    return run
