"""Operator schemas, which let torch check and convert a stand-in's arguments as it does the original's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch

Scalar: TypeAlias = float  # a schema's Scalar, which leaves an int an int
Lengths: TypeAlias = Sequence[int]  # a schema's SymInt[], for which a tensor may be passed too

_TYPES = {
    "Lengths": "SymInt[]",
    "list[Tensor]": "Tensor[]",
    "Sequence[int]": "int[]",
    "Sequence[bool]": "bool[]",
    "None": "()",
}
_EITHER = "Tensor | Sequence[int]"  # becomes two overloads


def optional_tensors(names: str) -> str:
    """Return the start of a list of options in schema notation."""
    return "".join(f"Tensor? {name}=None, " for name in names.split())


def _type(annotation: str) -> str:
    if annotation.startswith("tuple["):
        return f"({', '.join(_type(part.removesuffix(' | None')) for part in annotation[6:-1].split(', '))})"
    bare = annotation.removesuffix(" | None")
    return _TYPES.get(bare, bare) + "?" * (bare != annotation)


def _argument(parameter: inspect.Parameter, mutates: Collection[str], either: str) -> str:
    kind = _type(parameter.annotation.replace(_EITHER, either))
    if parameter.name in mutates:
        kind = kind.replace("Tensor", f"Tensor({parameter.name}!)")
    default = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
    return f"{kind} {parameter.name}" + ("" if default is parameter.empty else f"={default!r}")


def infer(body: Callable[..., Any], mutates: Collection[str], options: Sequence[str], has_out: bool) -> dict[str, str]:
    """Return the schema of each overload of a built-in body, from its annotations and further keyword options."""
    signature = inspect.signature(body)
    parameters = signature.parameters.values()

    def schema(either: str, *more: str) -> str:
        positional = [_argument(p, mutates, either) for p in parameters if p.kind is not p.KEYWORD_ONLY]
        keywords = [*(_argument(p, mutates, either) for p in parameters if p.kind is p.KEYWORD_ONLY), *options, *more]
        arguments = [*positional, "*", *keywords] if keywords else positional
        return f"({', '.join(arguments)}) -> {_type(signature.return_annotation)}"

    overloads = {"": schema("Tensor")}
    if any(_EITHER in parameter.annotation for parameter in parameters):
        overloads["List"] = schema("Sequence[int]")
    if has_out:
        several = signature.return_annotation.startswith("tuple[")
        outs = ("Tensor? workspace=None", "Tensor(out!)[] out") if several else ("Tensor(out!) out",)
        overloads["out"] = schema("Tensor", *outs)
    return overloads


def checked(name: str, schema: str) -> str:
    """Return a user's schema without the operator's name, which it may begin with."""
    head, bracket, rest = schema.strip().partition("(")
    if head.strip().removeprefix("npu::") not in ("", name):
        raise ValueError(f"the schema {schema!r} must begin with '(' or with '{name}('")
    try:
        torch._C.parse_schema(f"{name}{bracket}{rest}")
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"the schema {schema!r} is malformed: {error}") from None
    return bracket + rest


def with_defaults(function: Callable[..., Any], arguments: Sequence[torch.Argument]) -> Callable[..., Any]:
    """Return a kernel that passes every argument. torch leaves out those that equal the schema's default."""
    positional = [argument.default_value for argument in arguments if not argument.kwarg_only]
    keywords = {argument.name: argument.default_value for argument in arguments if argument.kwarg_only}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, *positional[len(args) :], **keywords | kwargs)

    return kernel
