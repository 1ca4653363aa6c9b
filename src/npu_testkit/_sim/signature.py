"""What the simulator needs to know from an operator's schema."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Arguments = dict[str, Any]
"""An operator's arguments by name. Trailing ones that were left at their defaults are absent."""

Step = Callable[[Arguments], Any]
"""Runs an operator on host tensors."""


class Signature:
    """An operator's schema, read once.

    Attributes:
        name: The bare name: "add_" for `aten::add_.Tensor`.
        family: The name shared with the in-place form: "add".
        tensors: The names of the arguments that hold tensors or lists of them.
        written: Those of them that the operator changes.
        outs: Those of them that only receive results.
        moves_data: False for an operator that only makes a view, allocates, or edits metadata.
        reads_values: False for one that takes only a shape and a dtype from its operand.
        depends_on_values: The host must read from the card before it can return.
    """

    def __init__(self, operator: torch._ops.OpOverload[..., Any]) -> None:
        schema = operator._schema
        self.operator = operator
        self.name = schema.name.partition("::")[2]
        self.family = self.name if self.name.endswith("__") else self.name.removesuffix("_")
        self.names = [argument.name for argument in schema.arguments]
        self.positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
        self.tensors = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
        written = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
        self.written = [argument.name for argument in written]
        self.outs = [argument.name for argument in written if argument.kwarg_only]
        if self.family in _UNDECLARED_WRITERS:
            self.written += [name for name in self.tensors if name.startswith("running_") and name not in self.written]
        self.inputs = [name for name in self.tensors if name not in self.outs]
        self.moves_data = not returns_view(schema) and self.family not in _ONLY_METADATA
        self.reads_values = not (self.name.endswith("_like") or self.name.startswith("new_"))
        self.depends_on_values = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
            operator.tags
        )
        self.pointwise = torch.Tag.pointwise in operator.tags
        self.random = torch.Tag.nondeterministic_seeded in operator.tags
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        return dict(zip(self.positional, args, strict=False), **kwargs)

    def call(self, body: Callable[..., Any], arguments: Arguments) -> Any:
        keywords, args = dict(arguments), []
        for name in self.positional:
            if name not in keywords:
                break
            args.append(keywords.pop(name))
        return body(*args, **keywords)


# These update their running statistics, though their schemas do not say so.
_UNDECLARED_WRITERS = frozenset(
    {"native_batch_norm", "batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}
)
_ONLY_METADATA = frozenset(
    """_has_compatible_shallow_copy_type empty empty_like empty_permuted empty_strided is_pinned is_same_size is_set_to
    new_empty new_empty_strided record_stream resize resize_as set""".split()
)


def returns_view(schema: torch._C.FunctionSchema) -> bool:
    alias = schema.returns[0].alias_info if schema.returns else None
    return alias is not None and not alias.is_write


def find_operator(qualified_name: str) -> torch._ops.OpOverload[..., Any]:
    """Return the operator for a name such as "aten::add.Tensor"."""
    namespace, _, rest = qualified_name.partition("::")
    name, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name)
    return getattr(packet, overload or "default")  # type: ignore[no-any-return]
