"""The copies of a model and its arguments that each run works on."""

from __future__ import annotations

import functools
import types
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from npu_testkit._execution import copying, tree
from npu_testkit._execution.captured import HOOK_TABLES

Dtypes = Mapping[torch.dtype, torch.dtype]


@dataclass(frozen=True)
class Side:
    """A model and its arguments. Only a copy may be run."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument_tensors(self) -> list[torch.Tensor]:
        return list(tree.tensors((self.args, self.kwargs)).values())

    def float_dtype(self) -> torch.dtype:
        """Return the dtype of most of the parameters, or else of the arguments."""
        for tensors in (self.model.parameters(), self.argument_tensors()):
            sizes: Counter[torch.dtype] = Counter()
            for tensor in tensors:
                if tensor.is_floating_point():
                    sizes[tensor.dtype] += tensor.numel()
            if sizes:
                return sizes.most_common(1)[0][0]
        return torch.get_default_dtype()

    def copy(self, device: torch.device, dtypes: Dtypes, *, tracking: torch.Tensor | None = None) -> Side:
        """Return a copy on a device, with no `.grad`. The copy of `tracking` requires a gradient."""
        parts = (self.model, self.args, self.kwargs)
        staying = {id(tensor) for tensor in self._host_arguments()}
        # Each module has a dozen empty hook tables, and copying them the general way would cost more than a run.
        replacements: dict[int, Any] = {id(table): type(table)() for table in self._empty_tables}
        for place, stays in ((device, False), (copying.CPU, True)):
            group = [tensor for tensor in self._tensors if (id(tensor) in staying) == stays]
            for old, new in zip(group, copying.copy_tensors(group, place, dtypes), strict=True):
                if isinstance(old, nn.Parameter):
                    new = nn.Parameter(new, old.requires_grad)
                    vars(new).update(vars(old))
                replacements[id(old)] = new.requires_grad_(old.requires_grad or old is tracking)
        model, args, kwargs = copying.substitute(parts, replacements, own=(*self.args, *self.kwargs.values()))
        replacements |= {id(old): new for old, new in zip(self.model.modules(), model.modules(), strict=True)}
        for module in model.modules():
            _redirect_patches(module, replacements)
        return Side(model, args, kwargs)

    @functools.cached_property
    def _tensors(self) -> list[torch.Tensor]:
        return list(tree.tensors((self.model, self.args, self.kwargs)).values())

    @functools.cached_property
    def _empty_tables(self) -> list[object]:
        held = (value for module in self.model.modules() for value in vars(module).values())
        return [value for value in held if type(value) in (dict, OrderedDict, set) and not value]

    def _host_arguments(self) -> list[torch.Tensor]:
        """Return the arguments that belong on the CPU, such as the lengths of sequences."""
        tensors = self.argument_tensors()
        if not all(tensor.is_cpu for tensor in tensors):  # the caller has placed them
            return [tensor for tensor in tensors if tensor.is_cpu and not tensor.is_floating_point()]
        return [value.batch_sizes for value in (*self.args, *self.kwargs.values()) if isinstance(value, PackedSequence)]


def _redirect_patches(module: nn.Module, copies: dict[int, Any]) -> None:
    """Make a patched `forward` or a hook that closes over the original model use the copy instead."""
    tables = [vars(module), *(table for name in HOOK_TABLES if (table := vars(module).get(name)))]
    for table in tables:
        for key, value in table.items():
            if callable(value):
                table[key] = _redirect(value, copies)


def _redirect(value: Any, copies: dict[int, Any], depth: int = 4) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if not depth:
        return value
    inner = functools.partial(_redirect, copies=copies, depth=depth - 1)
    if isinstance(value, types.MethodType):
        function, owner = inner(value.__func__), inner(value.__self__)
        return value if function is value.__func__ and owner is value.__self__ else types.MethodType(function, owner)
    if not isinstance(value, types.FunctionType):
        return value
    cells = [_redirect_cell(cell, inner) for cell in value.__closure__ or ()]
    defaults = [inner(default) for default in value.__defaults__ or ()]
    keywords = {name: inner(default) for name, default in (value.__kwdefaults__ or {}).items()}
    before = (*(value.__closure__ or ()), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    if all(new is old for new, old in zip((*cells, *defaults, *keywords.values()), before, strict=True)):
        return value
    clone = types.FunctionType(value.__code__, value.__globals__, value.__name__, tuple(defaults), tuple(cells))
    clone.__kwdefaults__ = keywords
    return clone


def _redirect_cell(cell: types.CellType, redirect: Any) -> types.CellType:
    try:
        contents = cell.cell_contents
    except ValueError:  # not yet assigned
        return cell
    redirected = redirect(contents)
    return cell if redirected is contents else types.CellType(redirected)
