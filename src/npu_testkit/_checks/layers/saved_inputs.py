"""What one module call was given, for running that module alone."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from npu_testkit._base.walker import map_leaves
from npu_testkit._checks.layers.outline import Other, Slot
from npu_testkit._checks.layers.trace import Call, Role, Trace
from npu_testkit._storage import files, trees

_KIND = "layer inputs"


@dataclass(frozen=True)
class LayerInputs:
    """The reference's inputs to one module call, on the CPU.

    Attributes:
        name: The module, for `model.get_submodule`.
        args: Its positional arguments. Tensors require a gradient if they did in the model.
        kwargs: Its keyword arguments.
        upstream: The gradient that reached each output, by paths such as "output" or "output[0]".
        omitted: The arguments that are neither tensors nor plain data, such as caches. None stands in their place.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    upstream: dict[str, torch.Tensor]
    omitted: tuple[str, ...]


def inputs_of(call: Call, trace: Trace, outline: Any) -> LayerInputs:
    """`outline` is that of the call's arguments on the device."""
    omitted = []
    copies: dict[str, torch.Tensor] = {}

    def restore(path: str, leaf: object) -> object:
        if isinstance(leaf, Other):
            omitted.append(f"{path} ({leaf.kind})")
            return None
        if not isinstance(leaf, Slot):
            return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf
        values = trace.of(call, Role.INPUT)[leaf.path].tensor
        return copies.setdefault(leaf.path, values.detach().requires_grad_(leaf.path in call.differentiable))

    args, kwargs = (map_leaves(restore, part, "input") for part in outline)
    upstream = {path: value.tensor for path, value in trace.of(call, Role.UPSTREAM).items()}
    return LayerInputs(call.name, args, kwargs, upstream, tuple(omitted))


def save(inputs: LayerInputs, path: Path) -> None:
    tensors: list[torch.Tensor] = []
    document = {field: trees.encode(value, tensors, field) for field, value in vars(inputs).items()}
    layouts = [[list(tensor.stride()), tensor.requires_grad] for tensor in tensors]
    files.save(path, _KIND, files.Archive({"inputs": document, "layouts": layouts}, tensors), "cpu")


def load(path: Path) -> LayerInputs:
    archive = files.load(path, _KIND)
    tensors = [
        torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor).requires_grad_(requires_grad)
        for tensor, (strides, requires_grad) in zip(archive.tensors, archive.document["layouts"], strict=True)
    ]
    return LayerInputs(**{field: trees.decode(node, tensors) for field, node in archive.document["inputs"].items()})
