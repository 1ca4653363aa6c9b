"""Running the CPU at the device's operand precision: HF32 on Ascend, TF32 on CUDA."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from npu_testkit._device.backend import OperandBits
from npu_testkit._device.selection import backend
from npu_testkit._execution.interception import Interceptor, base_name
from npu_testkit._layout.rounding import round_mantissa

# The positions of the multiplied operands. A bias is added at full precision.
_CONVOLUTIONS = {
    "convolution": (0, 1),
    "_convolution": (0, 1),
    "convolution_backward": (0, 1, 2),
    "conv_tbc": (0, 1),
}
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), (0, 1)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_"), (1, 2)),
    "_scaled_dot_product_flash_attention_for_cpu": (0, 1, 2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (0, 1, 2, 3),
    "mkldnn_rnn_layer": (0, 1, 2),
}


def rounded_operands(name: str, bits: OperandBits) -> tuple[tuple[int, ...], int]:
    """Return the positions of the operands that the device rounds for this operator, and the bits that it keeps."""
    if bits.conv and name in _CONVOLUTIONS:
        return _CONVOLUTIONS[name], bits.conv
    if bits.matmul and name in _PRODUCTS:
        return _PRODUCTS[name], bits.matmul
    return (), 0


class _OperandRounding(Interceptor):
    def __init__(self, bits: OperandBits) -> None:
        super().__init__()
        self._bits = bits

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        positions, bits = rounded_operands(base_name(operator), self._bits)
        operands = list(args)
        for position in positions:
            operand = operands[position]
            if operand.dtype == torch.float32 and operand.is_cpu and operand.layout == torch.strided:
                operands[position] = round_mantissa(operand, bits)
        return operator(*operands, **kwargs)


def device_precision() -> contextlib.AbstractContextManager[object]:
    """Return a context in which the CPU rounds fp32 operands as the device now does. Run backward inside it too."""
    bits = backend().operand_bits()
    return contextlib.nullcontext() if bits == OperandBits() else _OperandRounding(bits)
