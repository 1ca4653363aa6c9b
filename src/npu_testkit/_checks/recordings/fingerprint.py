"""What a run starts from, as JSON data: weights, inputs, structure, switches and versions."""

from __future__ import annotations

import dataclasses
import functools
import platform
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from npu_testkit._base.version import __version__
from npu_testkit._base.walker import leaves
from npu_testkit._device.backend import Backend
from npu_testkit._execution.bits import from_array, is_numeric_array, on_host
from npu_testkit._execution.precision import autocast_dtype
from npu_testkit._storage.files import raw_bytes
from npu_testkit._storage.trees import dtype_name, parse_dtype

Fingerprint = dict[str, Any]

_SAMPLES = 16
_CUDA_SWITCHES = (
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)


def take(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], device: Backend) -> Fingerprint:
    """Describe a model and its arguments, as they would now run on a device."""
    firsts: dict[int, str] = {}
    weights: dict[str, dict[str, Any]] = {}
    for name, tensor in named_weights(model).items():
        first = firsts.setdefault(id(tensor), name)
        weights[name] = _of_tensor(tensor) if first == name else weights[first]
    given = (*leaves(tuple(args), "input"), *leaves(dict(kwargs), "input"))
    return {
        "device": dataclasses.asdict(device.info),
        "operand_bits": dataclasses.asdict(device.operand_bits()),
        "switches": _switches(model, device),
        "versions": _versions(model, device),
        "modules": {name: [type(module).__name__, _settings(module)] for name, module in model.named_modules()},
        "weights": weights,
        "tied": {name: firsts[id(each)] for name, each in model.named_parameters(remove_duplicate=False)},
        "trained": [name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad],
        "inputs": {path: _of_input(leaf) for path, leaf in given},
    }


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def sample_of(tensor: Mapping[str, Any]) -> torch.Tensor:
    """Return the few values that a tensor's fingerprint holds."""
    data, dtype = bytearray.fromhex(tensor["sample"]), parse_dtype(tensor["dtype"])
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def _of_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values to run with")
    values = on_host(tensor).contiguous()
    return {
        "dtype": dtype_name(values.dtype),
        "shape": list(values.shape),
        "crc32": zlib.crc32(raw_bytes(values).data),
        "sample": raw_bytes(values.view(-1)[:: values.numel() // _SAMPLES | 1]).tobytes().hex(),
    }


def _of_input(leaf: Any) -> dict[str, Any] | str:
    if isinstance(leaf, torch.Tensor) or is_numeric_array(leaf):
        return _of_tensor(leaf if isinstance(leaf, torch.Tensor) else from_array(leaf))
    is_plain = isinstance(leaf, int | float | str | torch.dtype | torch.Size | None)
    return repr(leaf) if is_plain else f"a {type(leaf).__name__}"


def _settings(module: nn.Module) -> dict[str, str]:
    """Return attributes such as `training`, `eps` and `stride`. Other text, such as a path, differs by machine."""

    def is_setting(value: object) -> bool:
        if type(value) is tuple:
            return all(type(item) is int for item in value)
        return value.isidentifier() if type(value) is str else type(value) in (bool, int, float)

    return {name: repr(value) for name, value in vars(module).items() if name[0] != "_" and is_setting(value)}


def _switches(model: nn.Module, device: Backend) -> dict[str, str]:
    """Return the switches that bear on this model. Those that every device has are named alike on all."""
    autocast, bits = autocast_dtype(device.device), device.operand_bits()
    switches = {
        "autocast": dtype_name(autocast) if autocast else "off",
        "the default dtype": dtype_name(torch.get_default_dtype()),
        "use_deterministic_algorithms": str(torch.are_deterministic_algorithms_enabled()),
        "fp16 overflow": "saturating" if device.saturates() else "infinite",
    }
    if autocast is None and any(parameter.dtype == torch.float32 for parameter in model.parameters()):
        kept = {"matmul": bits.matmul}
        if any(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules()):
            kept["convolution"] = bits.conv
        switches |= {
            f"TF32 or HF32 in {name}": f"on ({count} bits)" if count else "off" for name, count in kept.items()
        }
    if device.device.type == "cuda":
        switches |= {name: str(functools.reduce(getattr, name.split("."), torch.backends)) for name in _CUDA_SWITCHES}
    return switches


def _versions(model: nn.Module, device: Backend) -> dict[str, str]:
    packages = {"torch", *(type(module).__module__.partition(".")[0] for module in model.modules())}
    packages |= {"torch_npu"} if device.info.is_torch_npu else set()
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(packages)}
    found |= {"npu-testkit": __version__, "Python": platform.python_version()}
    found["CUDA"] = torch.version.cuda if device.device.type == "cuda" else None
    return {name: str(version) for name, version in found.items() if version}
