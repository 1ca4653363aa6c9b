"""Ascend's arithmetic: 16-bit floats computed in fp32, shortened matrix operands, and saturation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._base.operands import HALVES, map_tensors, tensors_in
from npu_testkit._layout.rounding import round_mantissa
from npu_testkit._sim import state
from npu_testkit._sim.limits import torch_operators, wheel
from npu_testkit._sim.signature import Arguments, Signature, Step

# After their first result these return statistics, which stay in fp32.
_STATISTICS_FOLLOW = frozenset(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    _batch_norm_no_update native_layer_norm native_group_norm _weight_norm_interface
    _scaled_dot_product_flash_attention_for_cpu""".split()
)
# For operators that mix 16-bit data with fp32 parameters or statistics: the argument whose dtype each result takes.
_RESULT_DTYPES_FROM = {
    **dict.fromkeys(_STATISTICS_FOLLOW, ()),
    "native_batch_norm_backward": ("input", "weight", "weight"),
    "batch_norm_backward": ("input", "weight", "weight"),
    "native_layer_norm_backward": ("input", "weight", "bias"),
    "native_group_norm_backward": ("input", "weight", "weight"),
    "_weight_norm_interface_backward": ("saved_v", "saved_g"),
    "_scaled_dot_product_flash_attention_for_cpu_backward": ("query", "key", "value"),
}
# For two tensors of one 16-bit dtype, the CPU's kernels of these compute in fp32 and round once, as a card's do.
_ROUNDED_ONCE = frozenset({"add", "sub", "mul", "div"})
# So do these, of one tensor. A test compares them on every value.
ROUNDED_ONCE_ALONE = frozenset(
    """abs acos acosh asinh atan atanh ceil cos erfc erfinv exp exp2 expm1 floor frac hardsigmoid hardswish log log10
    log1p log2 neg reciprocal relu sgn sigmoid sign silu tan tanh trunc""".split()
)
_MULTIPLIED = operators.CONVOLUTIONS | operators.MATRIX_PRODUCTS
_FP16_LIMIT = torch.finfo(torch.float16).max


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to a 16-bit dtype, saturating where the chip does."""
    narrowed = values.to(dtype)
    saturates = dtype == torch.float16 and state.switches.saturate and _is_dense(narrowed)
    if saturates and not narrowed.isfinite().all():
        state.switches.overflowed = True
        return narrowed.nan_to_num(0, _FP16_LIMIT, -_FP16_LIMIT)
    return narrowed


def runs_as_on_the_cpu(signature: Signature) -> bool:
    """Tell whether a card hands the operator to the CPU, so that none of Ascend's rules hold for it."""
    return bool(wheel.fall_back(signature.operator.name())) and signature.family not in torch_operators.PARTS_OF_WHOLE


def _widens(signature: Signature) -> bool:
    return torch_operators.does_arithmetic(signature) and not runs_as_on_the_cpu(signature)


def widening_test(signature: Signature) -> Callable[[Sequence[Any], Arguments], bool]:
    """Return a test of whether the CPU's own kernel could give a call with 16-bit operands another result."""
    widens = _widens(signature) and signature.family not in ROUNDED_ONCE_ALONE
    if signature.family not in _ROUNDED_ONCE or not widens:
        return lambda args, kwargs: widens

    def is_mixed(args: Sequence[Any], kwargs: Arguments) -> bool:
        """Either operand may be a Python number."""
        return bool(kwargs) or len(args) != 2 or getattr(args[0], "dtype", 0) is not getattr(args[1], "dtype", 1)

    return is_mixed


def compute_halves_in_fp32(signature: Signature, step: Step) -> Step:
    """Widen 16-bit inputs, run the operator, and round its results once."""
    if not _widens(signature):
        return step

    def as_given(arguments: Arguments) -> Any:
        """Mixed dtypes compute in the wider one. Only the result may be fp16."""
        result = step(arguments)
        for tensor in tensors_in(result) if state.switches.saturate else ():
            if (saturated := narrow(tensor, tensor.dtype)) is not tensor:
                tensor.copy_(saturated)
        return result

    def run(arguments: Arguments) -> Any:
        floats = [t for t in tensors_in(*map(arguments.get, signature.inputs)) if t.is_floating_point()]
        dtypes = {tensor.dtype for tensor in floats}
        if not dtypes & HALVES:
            return as_given(arguments)
        if signature.family in _RESULT_DTYPES_FROM:
            return run_widened(signature, step, arguments, floats[0].dtype)
        if signature.pointwise:  # a 0-dim operand takes no part in type promotion
            dtypes = {tensor.dtype for tensor in floats if tensor.dim()} or dtypes
        dtype = dtypes.pop()
        outs = tensors_in(*map(arguments.get, signature.outs))
        asked = {arguments.get("dtype"), *(out.dtype for out in outs if out.is_floating_point() or out.is_complex())}
        if dtypes or dtype not in HALVES or not asked <= {None, dtype}:
            return as_given(arguments)
        return run_widened(signature, step, arguments, dtype)

    return run


def run_widened(signature: Signature, step: Step, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Run with every 16-bit tensor in fp32; give fp32 results the `dtype`."""
    widened: dict[int, torch.Tensor] = {}

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype in HALVES and id(tensor) not in widened:
            widened[id(tensor)] = tensor.float()
        return widened.get(id(tensor), tensor)

    wide = {
        name: torch.float32 if isinstance(value, torch.dtype) and value in HALVES else map_tensors(widen, value)
        for name, value in arguments.items()
    }
    result = step(wide)
    originals = {}
    for tensor in tensors_in(*map(arguments.get, signature.written)):
        computed = widened.get(id(tensor), tensor)
        originals[id(computed)] = tensor
        if computed is not tensor:
            if computed.shape != tensor.shape:
                tensor.resize_(computed.shape)
            rounded = narrow(computed, tensor.dtype)
            # Running statistics that are only read may be expanded, and then take no writes.
            if signature.family not in _STATISTICS_FOLLOW or not tensor.equal(rounded):
                tensor.copy_(rounded)

    def finish(value: Any, target: torch.dtype) -> Any:
        def finish_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            return narrow(tensor, target) if tensor.dtype == torch.float32 else tensor

        return map_tensors(finish_tensor, value)

    if signature.family in _STATISTICS_FOLLOW:
        return finish(result[0], dtype), *finish(result[1:], torch.float32)
    if sources := _RESULT_DTYPES_FROM.get(signature.family):
        dtypes = [dtype if arguments.get(name) is None else arguments[name].dtype for name in sources]
        return tuple(finish(value, target) for value, target in zip(result, dtypes, strict=True))
    return finish(result, dtype)


def _shortening(convolution: bool) -> int | torch.dtype | None:
    """Return what the cube unit now makes of fp32 operands: so many mantissa bits, or fp16."""
    switches, bits = state.switches, state.chip.family.hf32_bits
    mode = switches.options.get("ACL_PRECISION_MODE")
    to_fp16 = bits is None if mode is None else mode == "allow_fp32_to_fp16"
    hf32 = switches.conv_hf32 if convolution else switches.matmul_hf32
    if switches.cube_math_type is not None and not convolution:
        to_fp16, hf32 = switches.cube_math_type in (1, 2), switches.cube_math_type in (1, 3)
    if hf32 and bits is not None:
        return bits
    return torch.float16 if to_fp16 else None


def _shorten(tensor: torch.Tensor, convolution: bool) -> torch.Tensor:
    if tensor.dtype != torch.float32 or not _is_dense(tensor) or (form := _shortening(convolution)) is None:
        return tensor
    return round_mantissa(tensor, form) if isinstance(form, int) else narrow(tensor, form).float()


def shortening_test(signature: Signature) -> Callable[[], object] | None:
    """For an operator of the cube unit, return a test of whether its operands are shortened at present."""
    is_convolution = signature.family in operators.CONVOLUTIONS
    return functools.partial(_shortening, is_convolution) if signature.family in _MULTIPLIED else None


def shorten_matrix_operands(signature: Signature, step: Step) -> Step:
    """Round the fp32 operands of a convolution or matrix product as the cube unit does. Addends stay whole."""
    if signature.family not in _MULTIPLIED:
        return step
    convolution = signature.family in operators.CONVOLUTIONS
    operands = [signature.positional[position] for position in _MULTIPLIED[signature.family]]

    def run(arguments: Arguments) -> Any:
        result = step(arguments | {name: _shorten(arguments[name], convolution) for name in operands})
        if signature.name == "convolution_backward" and result[2] is not None and not signature.outs:
            # The bias gradient is a plain sum, which never enters the cube unit.
            gradient = arguments["grad_output"]
            total = gradient.transpose(0, 1).flatten(1).sum(1, dtype=torch.promote_types(gradient.dtype, torch.float32))
            # Without input channels torch's result has no channels either, and the bias had no effect.
            return *result[:2], total.to(result[2].dtype) if len(total) else result[2]
        return result

    return run
