"""The table of built-in stand-ins."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from npu_testkit._sim.operators import schemas
from npu_testkit._sim.operators.support import not_modelled, require, write_out

_Body = TypeVar("_Body", bound=Callable[..., Any])

_TOPICS = (
    "activations attention_inference attention_training block_quantizing boxes caches dropout experts indexer losses "
    "norms optimizers packing products quantized_products quantizing rearranging regions rotary sampling"
)
_table: dict[str, Operator] = {}


@dataclass(frozen=True)
class Operator:
    """A body, and how to call it.

    Attributes:
        differentiable: The original has a gradient. Otherwise a backward pass through it raises.
        mutates: The arguments that the body writes to, or None to find them by comparing.
        on_device: The body is made of aten operators and runs on the device itself, with its precision rules.
        host_arguments: Tensor arguments that must be on the CPU.
        host_results: The positions of the results that stay on the CPU.
        unmodelled: Keyword options that raise when they are used, each with its part of the schema.
        has_out: The result may be delivered through `out=`.
        signatures: Gives the schema of each overload, without the name. With none, torch does not see the call.
    """

    name: str
    body: Callable[..., Any]
    differentiable: bool = False
    mutates: tuple[str, ...] | None = ()
    on_device: bool = False
    host_arguments: tuple[str, ...] = ()
    unmodelled: Mapping[str, str] = field(default_factory=dict)
    has_out: bool = False
    signatures: Callable[[], Mapping[str, str]] = dict
    host_results: tuple[int, ...] = ()

    @functools.cached_property
    def parameters(self) -> inspect.Signature:
        return inspect.signature(self.body)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the body on the tensors as they are, with the keywords that the original takes."""
        for option in kwargs:  # torch passes a keyword only if it differs from its default
            if option in self.unmodelled:
                raise not_modelled(f"the option {option} of {self.name}")
        out = kwargs.pop("out", None) if self.has_out else None
        if out is None:
            return self.body(*args, **kwargs)
        kwargs.pop("workspace", None)  # scratch memory
        result = self.body(*args, **kwargs)
        if isinstance(out, Tensor):
            return write_out(out, result)
        require(len(out) == len(result), f"out must hold {len(result)} tensors, but holds {len(out)}")
        return tuple(write_out(to, value) if value.numel() else to for to, value in zip(out, result, strict=True))


def operator(
    *names: str,
    differentiable: bool = False,
    mutates: tuple[str, ...] = (),
    on_device: bool = False,
    host_arguments: tuple[str, ...] = (),
    host_results: tuple[int, ...] = (),
    unmodelled: str = "",
    has_out: bool = False,
    has_schema: bool = True,
) -> Callable[[_Body], _Body]:
    """List a function as the stand-in for some names, by default its own. `unmodelled` is in schema notation."""

    def register(body: _Body) -> _Body:
        options = {part.split()[1].split("=")[0]: part for part in unmodelled.split(", ") if part}
        signatures = functools.partial(schemas.infer, body, mutates, [*options.values()], has_out)
        for name in names or [body.__name__]:
            _table[name] = Operator(
                name,
                body,
                differentiable,
                mutates,
                on_device,
                host_arguments,
                options,
                has_out,
                signatures if has_schema else dict,
                host_results,
            )
        return body

    return register


@functools.cache
def built_in() -> Mapping[str, Operator]:
    for topic in _TOPICS.split():
        importlib.import_module(f"{__package__}.{topic}")
    return _table
