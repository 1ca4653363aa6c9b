"""The tensors and modules that a function reaches without being handed them: closures, globals, a TestCase's fields."""

from __future__ import annotations

import contextlib
import functools
import types
import unittest
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base.source import nested_code
from npu_testkit._execution.recorded import MARK
from npu_testkit._execution.tensor_hooks import is_our_hook

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass(frozen=True, eq=False)
class Slot:
    """A variable: a closure's cell, an entry of a namespace, or a function's default argument."""

    name: str
    holder: types.CellType | dict[str, Any] | types.FunctionType
    index: int = 0

    def get(self) -> Any:
        if isinstance(self.holder, types.FunctionType):
            return (self.holder.__defaults__ or ())[self.index]
        if isinstance(self.holder, dict):
            return self.holder.get(self.name)
        try:
            return self.holder.cell_contents
        except ValueError:  # not assigned yet
            return None

    def set(self, value: object) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        elif isinstance(self.holder, types.FunctionType):
            defaults = self.holder.__defaults__ or ()
            self.holder.__defaults__ = (*defaults[: self.index], value, *defaults[self.index + 1 :])
        else:
            self.holder.cell_contents = value


def _slots_of(value: object) -> list[Slot]:
    if isinstance(value, unittest.TestCase):
        return [Slot(name, vars(value)) for name in vars(value) if not name.startswith("_")]
    if not isinstance(value, types.FunctionType) or getattr(value, MARK, False):
        return []
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    slots = [Slot(name, cell) for name, cell in cells]
    if not str(value.__globals__.get("__name__")).startswith(("torch.", "npu_testkit.")):
        slots += [Slot(name, value.__globals__) for code in nested_code(value.__code__) for name in code.co_names]
    return slots


def _default_slots(value: object) -> list[Slot]:
    if not isinstance(value, types.FunctionType):
        return []
    code, keywords = value.__code__, value.__kwdefaults__ or {}
    names = code.co_varnames[code.co_argcount - len(value.__defaults__ or ()) : code.co_argcount]
    return [*(Slot(name, value, index) for index, name in enumerate(names)), *(Slot(key, keywords) for key in keywords)]


def _patches(module: torch.nn.Module) -> list[object]:
    """Return the callables attached to a module. Our own hooks are left out: they must ignore its copies."""
    hooks = (hook for table in HOOK_TABLES for hook in vars(module).get(table, {}).values())
    theirs = (hook for hook in hooks if not is_our_hook(hook))
    return [*filter(callable, vars(module).values()), *theirs]


def find_slots(roots: Iterable[object]) -> tuple[Slot, ...]:
    """Return the variables that hold a tensor or a module, in these functions and in those that they call nearby."""
    found: dict[tuple[int, str], Slot] = {}
    seen: dict[int, object] = {}
    waiting = list(roots)
    patches: set[int] = set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, types.MethodType):
            waiting += [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            waiting.append(value.func)
        if isinstance(value, torch.nn.Module):  # a hook or a patched `forward` closes over the original module
            attached = _patches(value)
            patches.update(map(id, attached))
            waiting += [*value.children(), *attached]
        for slot in (*_slots_of(value), *_default_slots(value if id(value) in patches else None)):
            held = slot.get()
            owner = held.__self__ if isinstance(held, types.MethodType) else held
            if isinstance(owner, (torch.Tensor, torch.nn.Module)):
                found[id(slot.holder), slot.name] = slot
                waiting.append(held)
            elif isinstance(slot.holder, types.CellType) or getattr(held, "__globals__", None) is slot.holder:
                waiting.append(held)
    return tuple(found.values())


@contextlib.contextmanager
def holding(slots: Sequence[Slot], values: Sequence[object]) -> Iterator[None]:
    """Point the variables at other values for the length of a block."""
    before = [slot.get() for slot in slots]
    try:
        for slot, value in zip(slots, values, strict=True):
            slot.set(value)
        yield
    finally:
        for slot, value in zip(slots, before, strict=True):
            slot.set(value)
