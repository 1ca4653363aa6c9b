"""The calls that a survey makes. Each is one operator, at a size that no card refuses, so only the dtype decides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ROWS, _COLUMNS = _SHAPE = 16, 64


class Inputs:
    """Makes the same CPU tensors of one dtype on every machine."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def between(self, low: float, high: float, shape: tuple[int, ...]) -> Tensor:
        if self.dtype == torch.bool:
            return self.mask(*shape)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return (self.index(5, *shape) + 1).to(self.dtype)
        real, imaginary = torch.rand(2, *shape, generator=self._generator, dtype=torch.float64) * (high - low) + low
        return (torch.complex(real, imaginary) if self.dtype.is_complex else real).to(self.dtype)

    def __call__(self, *shape: int) -> Tensor:
        return self.between(-2, 2, shape or _SHAPE)

    def unit(self, *shape: int) -> Tensor:
        """Floats inside the domain of every function of one variable but acosh."""
        return self.between(0.1, 0.9, shape or _SHAPE)

    def index(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator)

    def distinct(self, end: int, count: int) -> Tensor:
        return torch.randperm(end, generator=self._generator)[:count]

    def mask(self, *shape: int) -> Tensor:
        return self.index(2, *(shape or _SHAPE)).bool()


@dataclass(frozen=True)
class Case:
    """One operator, and how to call it in any dtype.

    Attributes:
        name: The operator as findings name it.
        overload: The overload to call; empty to let torch choose by the arguments.
        arguments: Makes the positional arguments. A dict at their end holds keywords.
        is_compared: False if two correct results can differ, as random ones do.
    """

    name: str
    overload: str
    arguments: Callable[[Inputs], tuple[Any, ...]]
    is_compared: bool = True

    def operator(self) -> Callable[..., Any]:
        namespace, name = self.name.replace("torch_npu.", "npu::").split("::")
        packet: Callable[..., Any] = getattr(getattr(torch.ops, namespace), name)
        return getattr(packet, self.overload) if self.overload else packet


def _cases(
    prefix: str, names: str, arguments: Callable[[Inputs], tuple[Any, ...]], is_compared: bool = True
) -> list[Case]:
    parts = (name.partition(".") for name in names.split())
    return [Case(prefix + name, overload, arguments, is_compared) for name, _, overload in parts]


_aten, _npu = functools.partial(_cases, "aten::"), functools.partial(_cases, "torch_npu.")
_IMAGES = 2, 16, 8, 8
_HEADS = 1, 2, 16, 64

CASES = (
    *_aten(
        """abs neg sign sgn ceil floor round trunc frac exp exp2 expm1 sin cos sinh cosh tanh atan asinh erf erfc
        sigmoid relu gelu silu mish elu leaky_relu softplus hardtanh hardswish hardsigmoid log_sigmoid_forward glu
        logical_not bitwise_not isnan isinf nan_to_num signbit angle clone tril triu nonzero sum mean max min all any
        median var std linalg_vector_norm nansum sort argmax argmin trace""",
        lambda x: (x(),),
    ),
    *_aten(
        "sqrt rsqrt reciprocal log log2 log10 log1p tan asin acos atanh erfinv logit lgamma digamma",
        lambda x: (x.unit(),),
    ),
    *_aten(
        """add sub mul maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor bitwise_and
        bitwise_or bitwise_xor atan2 hypot copysign logaddexp mse_loss smooth_l1_loss huber_loss""",
        lambda x: (x(), x()),
    ),
    *_aten(
        "div floor_divide remainder fmod pow xlogy binary_cross_entropy binary_cross_entropy_with_logits",
        lambda x: (x.unit(), x.unit()),
    ),
    *_aten("addcmul addcdiv lerp", lambda x: (x(), x(), x.unit())),
    *_aten("clamp", lambda x: (x(), 0, 1)),
    *_aten("where", lambda x: (x.mask(), x(), x())),
    *_aten("masked_fill", lambda x: (x(), x.mask(), 1)),
    *_aten("masked_select", lambda x: (x(), x.mask())),
    *_aten("_to_copy", lambda x: (Inputs(torch.float32).unit() * 4, {"dtype": x.dtype})),
    *_aten("cumsum logcumsumexp cummax mode", lambda x: (x(), 1)),
    *_aten("prod cumprod", lambda x: (x(_ROWS, 3), 1)),
    *_aten("amax amin logsumexp flip", lambda x: (x(), [1])),
    *_aten("_softmax _log_softmax", lambda x: (x(), 1, False)),
    *_aten("topk kthvalue", lambda x: (x(), 4)),
    *_aten("_unique2", lambda x: (x(),)),
    *_aten("histc", lambda x: (x(), 4, -8, 8)),
    *_aten("cat stack", lambda x: ([x(), x()],)),
    *_aten("repeat constant_pad_nd reflection_pad1d replication_pad1d", lambda x: (x(), [1, 2])),
    *_aten("roll", lambda x: (x(), [3], [1])),
    *_aten("repeat_interleave.self_int", lambda x: (x(), 2, 0)),
    *_aten("index.Tensor", lambda x: (x(), [x.index(_ROWS, 5)])),
    *_aten("index_put", lambda x: (x(), [x.distinct(_ROWS, 5)], x(5, _COLUMNS))),
    *_aten("index_select", lambda x: (x(), 0, x.index(_ROWS, 5))),
    *_aten("index_add index_copy", lambda x: (x(), 0, x.distinct(_ROWS, 5), x(5, _COLUMNS))),
    *_aten("index_fill", lambda x: (x(), 0, x.distinct(_ROWS, 5), 1)),
    *_aten("gather", lambda x: (x(), 1, x.index(_COLUMNS, _ROWS, 5))),
    *_aten("scatter scatter_add", lambda x: (x(), 1, x.distinct(_COLUMNS, _ROWS).unsqueeze(1), x(_ROWS, 1))),
    *_aten("embedding", lambda x: (x(), x.index(_ROWS, 5))),
    *_aten("mm", lambda x: (x(), x(_COLUMNS, 32))),
    *_aten("addmm", lambda x: (x(32), x(), x(_COLUMNS, 32))),
    *_aten("bmm", lambda x: (x(2, 16, 32), x(2, 32, 16))),
    *_aten("baddbmm", lambda x: (x(2, 16, 16), x(2, 16, 32), x(2, 32, 16))),
    *_aten("mv", lambda x: (x(), x(_COLUMNS))),
    *_aten("dot", lambda x: (x(_COLUMNS), x(_COLUMNS))),
    *_aten("linalg_inv_ex", lambda x: (x.unit(4, 4) + 4 * torch.eye(4).to(x.dtype),)),
    *_aten("convolution", lambda x: (x(*_IMAGES), x(16, 16, 3, 3), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)),
    *_aten("avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d", lambda x: (x(*_IMAGES), [2, 2])),
    *_aten("upsample_nearest2d.default", lambda x: (x(*_IMAGES), [16, 16])),
    *_aten("upsample_bilinear2d.default upsample_bicubic2d.default", lambda x: (x(*_IMAGES), [16, 16], False)),
    *_aten("grid_sampler_2d", lambda x: (x(*_IMAGES), x.unit(2, 4, 4, 2), 0, 0, False)),
    *_aten("im2col", lambda x: (x(*_IMAGES), [2, 2], [1, 1], [0, 0], [1, 1])),
    *_aten("native_layer_norm", lambda x: (x(), [_COLUMNS], x(_COLUMNS), x(_COLUMNS), 1e-5)),
    *_aten("native_group_norm", lambda x: (x(*_IMAGES), x(16), x(16), 2, 16, 64, 4, 1e-5)),
    *_aten("native_batch_norm", lambda x: (x(*_IMAGES), x(16), x(16), x(16), x.unit(16), False, 0.1, 1e-5)),
    *_aten("nll_loss_forward", lambda x: (x(), x.index(_COLUMNS, _ROWS), None, 1, -100)),
    *_aten("native_dropout", lambda x: (x(), 0.5, True), is_compared=False),
    *_aten("multinomial", lambda x: (x.unit(), 1), is_compared=False),
    *_npu("npu_swiglu npu_gelu npu_fast_gelu npu_moe_gating_top_k_softmax", lambda x: (x(),)),
    *_npu("npu_dynamic_quant", lambda x: (x(),), is_compared=False),  # a value near a half may round either way
    *_npu("npu_rms_norm", lambda x: (x(), x(_COLUMNS))),
    *_npu("npu_add_rms_norm", lambda x: (x(), x(), x(_COLUMNS))),
    *_npu("npu_rotary_mul", lambda x: (x(1, 16, 2, 128), x(1, 16, 1, 128), x(1, 16, 1, 128))),
    *_npu("npu_fusion_attention", lambda x: (x(*_HEADS), x(*_HEADS), x(*_HEADS), 2, "BNSD", {"scale": 0.125})),
    *_npu(
        "npu_fused_infer_attention_score",
        lambda x: (x(*_HEADS), x(*_HEADS), x(*_HEADS), {"num_heads": 2, "input_layout": "BNSD", "scale": 0.125}),
    ),
)
