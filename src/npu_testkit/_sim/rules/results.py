"""The results as torch_npu's host code allocates them, where their strides, dtype or shape are not the CPU's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._sim import state
from npu_testkit._sim.limits import guard, wheel
from npu_testkit._sim.signature import Arguments, Signature, Step

Rule = Callable[[Step, Arguments], Any]

_KEEPING_STRIDES = frozenset({"clone", "_fft_c2c", "_fft_c2r", "_fft_r2c", "_linalg_svd"})
_MASK_BLOCK, _MASK_BYTES = 16, 32


def are_contiguous(signature: Signature) -> bool:
    keeps = signature.name in _KEEPING_STRIDES or "memory_format" in signature.names
    return wheel.lists("allocating", signature.operator.name()) and not keeps


def packed(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout is torch.strided and not tensor.is_nested else tensor


def _gives_masks() -> bool:
    return state.chip.family.internal_formats and not state.switches.compatible_impl


def _pool_with_mask(step: Step, arguments: Arguments) -> Any:
    """The mask means something only to the backward kernel. Here it is empty, and that one looks at the input."""
    values, indices = step(arguments)
    if not _gives_masks():
        return values, indices.int()
    window, blocks = arguments["kernel_size"], -(-values.shape[-2:].numel() // _MASK_BLOCK) + 1
    return values, indices.new_zeros(*values.shape[:-2], window[0] * window[-1], blocks * _MASK_BYTES, dtype=torch.int8)


def _pool_backward(pool: Any, step: Step, arguments: Arguments) -> Any:
    if arguments["indices"].dtype == torch.int8 or state.chip.family.jit_by_default:
        options = (arguments[name] for name in ("self", "kernel_size", "stride", "padding", "dilation", "ceil_mode"))
        arguments = arguments | {"indices": pool(*options)[1]}
    return step(arguments)


def _pool_with_int32(step: Step, arguments: Arguments) -> Any:
    values, indices = step(arguments)
    return values, indices if values.dtype == torch.float64 else indices.int()  # that goes to the CPU


def _volume_pool(step: Step, arguments: Arguments) -> Any:
    """The first generation's kernel finds no indices, and gives the values twice."""
    values, indices = _pool_with_int32(step, arguments)
    return values, values.clone() if state.chip.family.jit_by_default else indices


def _batch_norm(step: Step, arguments: Arguments) -> Any:
    result, *statistics = step(arguments)
    return result, *(statistics if arguments["training"] else (result.new_zeros(result.shape[1]) for _ in statistics))


def _group_norm(step: Step, arguments: Arguments) -> Any:
    result, *statistics = step(arguments | {"input": arguments["input"].contiguous()})
    return result, *(each.to(result.dtype) for each in statistics)


def _real_fft(step: Step, arguments: Arguments) -> Any:
    """Of the dimensions that are transformed, the halved one lies outermost."""
    result, dims = step(arguments), arguments["dim"]
    order = [*(dim for dim in range(result.dim()) if dim not in dims), dims[-1], *dims[:-1]]
    is_reordered = arguments["onesided"] and len(dims) > 1
    return result.permute(order).contiguous().movedim(tuple(range(len(order))), order) if is_reordered else result


def _svd(step: Step, arguments: Arguments) -> Any:
    left, values, right = step(arguments)
    return left.contiguous(), values, right.mT.contiguous().mT if right.dim() > 1 else right


def _copied_back(signature: Signature, step: Step, arguments: Arguments) -> Any:
    """The CPU's kernel may choose the strides of an empty `out`. A fall-back copies its values to a contiguous one."""
    empty = {name: out for name in signature.outs if isinstance(out := arguments[name], Tensor) and not out.numel()}
    result = step(arguments)
    for out in (each for each in empty.values() if each.layout is torch.strided and not each.is_contiguous()):
        values = out.clone()
        out.as_strided_(out.shape, values.contiguous().stride()).copy_(values)
    return result


_RULES: dict[str, Rule] = {
    "max_pool2d_with_indices": _pool_with_mask,
    "max_pool2d_with_indices_backward": functools.partial(_pool_backward, torch.ops.aten.max_pool2d_with_indices),
    "max_pool3d_with_indices": _volume_pool,
    "max_pool3d_with_indices_backward": functools.partial(_pool_backward, torch.ops.aten.max_pool3d_with_indices),
    "adaptive_max_pool3d": _pool_with_int32,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "native_group_norm": _group_norm,
    "_fft_r2c": _real_fft,
    "_linalg_svd": _svd,
    "native_dropout_backward": lambda step, arguments: step(arguments).to(arguments["grad_output"].dtype),
}


def have_a_rule(signature: Signature) -> bool:
    return signature.name in _RULES and not signature.outs


def _other_dtype(signature: Signature, overload: str, arguments: Arguments) -> torch.dtype | None:
    if not (dtypes := wheel.result_dtypes(overload, state.switches.jit_compile)) or arguments.get("dtype"):
        return None
    given, *others = {tensor.dtype for tensor in tensors_in(*arguments.values())}
    if others or given not in dtypes:
        return None
    limit = guard.limits_of(signature, state.chip).broken_by(arguments)
    return None if limit and limit.falls_back else dtypes[given]


def as_allocated(signature: Signature, step: Step) -> Step:
    overload, packs = signature.operator.name(), are_contiguous(signature)
    rule = _RULES[signature.name] if have_a_rule(signature) else None
    if signature.outs and wheel.fall_back(overload):
        return functools.partial(_copied_back, signature, step)
    if not (rule or packs):
        return step

    def run(arguments: Arguments) -> Any:
        result = rule(step, arguments) if rule else step(arguments)
        if dtype := _other_dtype(signature, overload, arguments):
            result = map_tensors(lambda each: (each if dtype.is_complex else each.real).to(dtype), result)
        return map_tensors(packed, result) if packs else result

    return run
