"""Printing device tensors from the host, since a chip may refuse the operators with which torch formats them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import _tensor_str


def install() -> None:
    format_values: Any = _tensor_str._tensor_str

    @functools.wraps(format_values)
    def format_on_host(tensor: torch.Tensor, indent: int) -> Any:
        ours = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == "npu"
        return format_values(tensor.detach().cpu() if ours else tensor, indent)

    _tensor_str._tensor_str = format_on_host
