"""torch.compile for the simulated device: torch traces as it would for a card, and the graph then runs eagerly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from npu_testkit._sim import state

_ASCEND_BACKENDS = ("npu", "npugraph_ex", "npugraphs")


def run_eagerly(graph: Any, example_inputs: object, **options: object) -> Callable[..., Any]:
    state.warn_once(
        "torch.compile: the simulated npu has no compiler, so the traced graph runs eagerly. "
        "This says nothing about what Ascend's compilers accept or compute."
    )
    forward: Callable[..., Any] = graph.forward
    return forward


def _uses_device(graph: Any) -> bool:
    values = pytree.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in values)


def _for_host_graphs(inductor: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inductor)
    def call(wrapper: object, graph: Any, inputs: object, **options: object) -> Any:
        return run_eagerly(graph, inputs) if _uses_device(graph) else inductor(wrapper, graph, inputs, **options)

    return call


def _with_ascend_backends(compile: Callable[..., Any]) -> Callable[..., Any]:
    # Not register_backend, which would import torch's compiler into every simulated run.
    @functools.wraps(compile)
    def compiling(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") in _ASCEND_BACKENDS:
            kwargs["backend"] = run_eagerly
        elif kwargs.get("backend", "inductor") == "inductor" and kwargs.get("options"):
            kwargs["options"] = {key: value for key, value in kwargs["options"].items() if not key.startswith("npu_")}
        return compile(*args, **kwargs)

    return compiling


def install() -> None:
    inductor: Any = torch._TorchCompileInductorWrapper
    inductor.__call__ = _for_host_graphs(inductor.__call__)
    torch.compile = _with_ascend_backends(torch.compile)
