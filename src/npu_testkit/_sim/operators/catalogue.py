"""The table of built-in stand-ins."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from npu_testkit._sim.operators import schemas
from npu_testkit._sim.operators.support import not_modelled, require, write_out

_Body = TypeVar("_Body", bound=Callable[..., Any])

_TOPICS = """activations attention_inference attention_training block_quantizing boxes caches dropout experts indexer
    linear_attention losses norms optimizers packing products quantized_products quantizing rearranging regions rotary
    sampling"""
_table: dict[str, Operator] = {}
# torch_npu hands their `out` to the kernel as it is.
_WITH_FIXED_OUT = ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2", "npu_transpose")


@dataclass(frozen=True)
class Operator:
    """A body, and how to call it.

    Attributes:
        differentiable: The original has a gradient. Otherwise a backward pass through it raises.
        mutates: The arguments that the body writes to, or None to find them by comparing.
        on_device: The body is made of aten operators and runs on the device itself, with its precision rules.
        host_arguments: Tensor arguments that must be on the CPU.
        host_results: The positions of the results that stay on the CPU.
        signatures: Gives the schema of each overload, without the name. With none, torch does not see the call.
    """

    name: str
    body: Callable[..., Any]
    differentiable: bool = False
    mutates: tuple[str, ...] | None = ()
    on_device: bool = False
    host_arguments: tuple[str, ...] = ()
    signatures: Callable[[], Mapping[str, str]] = dict
    host_results: tuple[int, ...] = ()

    @functools.cached_property
    def parameters(self) -> inspect.Signature:
        return inspect.signature(self.body)

    @functools.cached_property
    def _arguments(self) -> dict[str, torch.Argument]:
        """The schema's arguments; those of the first overload come first."""
        parsed = [torch._C.parse_schema(self.name.rpartition(":")[2] + each) for each in self.signatures().values()]
        return {argument.name: argument for schema in parsed for argument in schema.arguments}

    @property
    def has_out(self) -> bool:
        """The schema has an `out=`, of which the body knows nothing."""
        return "out" in self._arguments and "out" not in self.parameters.parameters

    def _options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords that the body takes. The schema's others are not modelled, so none may be in use."""
        if not (kwargs and self._arguments):
            return kwargs
        taken = self.parameters.parameters
        if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            return kwargs
        for name, value in kwargs.items():
            is_ignored = name in taken or name == "workspace"  # scratch memory
            if not is_ignored and (isinstance(value, Tensor) or value != self._arguments[name].default_value):
                raise not_modelled(f"the option {name} of {self.name}")
        return {name: value for name, value in kwargs.items() if name in taken}

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the body on the tensors as they are, with the keywords that the original takes."""
        for name, argument in list(self._arguments.items())[len(args) :]:  # the body may have other names for these
            if argument.kwarg_only or name not in kwargs:
                break
            args = *args, kwargs.pop(name)
        out = kwargs.pop("out", None) if self.has_out else None
        kwargs = self._options(kwargs)
        if out is None:
            return self.body(*args, **kwargs)
        result = self.body(*args, **kwargs)
        write = _fill if self.name in _WITH_FIXED_OUT else write_out
        if isinstance(out, Tensor):
            return write(out, result)
        require(len(out) == len(result), f"out must hold {len(result)} tensors, but holds {len(out)}")
        return tuple(write(to, value) if value.numel() else to for to, value in zip(out, result, strict=True))


def _fill(out: Tensor, value: Tensor) -> Tensor:
    require(out.numel() == value.numel(), f"out is not resized: {list(out.shape)} cannot hold {list(value.shape)}")
    return write_out(out, value.reshape(out.shape))


def operator(
    *names: str,
    differentiable: bool = False,
    mutates: tuple[str, ...] = (),
    on_device: bool = False,
    host_arguments: tuple[str, ...] = (),
    host_results: tuple[int, ...] = (),
    has_schema: bool = True,
) -> Callable[[_Body], _Body]:
    """List a function as the stand-in for some names, by default its own."""

    def register(body: _Body) -> _Body:
        for name in names or [body.__name__]:
            signatures = functools.partial(schemas.of_original, name) if has_schema else dict
            _table[name] = Operator(
                name, body, differentiable, mutates, on_device, host_arguments, signatures, host_results
            )
        return body

    return register


@functools.cache
def built_in() -> Mapping[str, Operator]:
    for topic in _TOPICS.split():
        importlib.import_module(f"{__package__}.{topic}")
    return _table
