"""What one check runs: two calls, and the tensors that they start from, by name."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from npu_testkit._base import walker
from npu_testkit._compare.standard import Standard
from npu_testkit._compare.standards.linear import Default
from npu_testkit._device.backend import OperandBits
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.caches import Entries
from npu_testkit._execution.captured import Slot, find_slots
from npu_testkit._execution.randomness import RandomState
from npu_testkit._execution.reach import Reach
from npu_testkit._execution.recorded import MARK
from npu_testkit._execution.setting import Context

THIS_SIDE = object()
"""An argument that stands for the device of whichever side is running."""


@dataclass(frozen=True, eq=False)
class Call:
    """A function with its arguments.

    Attributes:
        captured: The variables through which it reaches other tensors and modules.
        tensors: Everything above that is a tensor, by the name that messages use.
        resident: The names of those that stay on their own device, as they would when the caller ran the function.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    captured: tuple[Slot, ...]
    tensors: dict[str, torch.Tensor]
    resident: frozenset[str]


def describe_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    captures: bool = True,
    places: bool = True,
) -> Call:
    """Find and name a call's tensors. Without `places`, the function puts what it holds on the device by itself."""
    values = (*args, *kwargs.values())
    captured = find_slots([function, *values]) if captures else ()
    named: dict[int, tuple[str, torch.Tensor]] = {}
    for key, value in (*enumerate(args), *kwargs.items()):
        for path, tensor in walker.tensors(value, f"argument {key}").items():
            named.setdefault(id(tensor), (path, tensor))
    handed, taken = set(named), {name for name, _ in named.values()}
    held = [("", function), *((slot.name, slot.get()) for slot in captured)]
    modules = walker.modules([values, held])
    buffers = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
    for root, value in held:
        for path, tensor in walker.tensors(value, root).items():
            kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "variable"
            name = f"{'buffer' if id(tensor) in buffers else kind} {path.lstrip('.')}"
            while id(tensor) not in named and name in taken:
                name += "'"
            taken.add(name)
            named.setdefault(id(tensor), (name, tensor))
    # `module.to(device)` leaves a plain attribute behind. Moving it here would hide that mistake.
    unregistered = {id(value) for module in modules for value in vars(module).values()}

    def moves(tensor: torch.Tensor) -> bool:
        if id(tensor) in handed:
            return id(tensor) not in unregistered
        return isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad or id(tensor) in buffers

    tensors = dict(named.values())
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} belongs to a lazy module that has no weights yet; call the module once first")
    resident = frozenset(name for name, tensor in tensors.items() if not (places and moves(tensor)))
    return Call(function, args, kwargs, captured, tensors, resident)


def with_patches(call: Call) -> tuple[Slot, ...]:
    """Return the call's variables, and those through which the patches that are now in place reach its modules."""
    modules = walker.modules([call.function, call.args, call.kwargs, [slot.get() for slot in call.captured]])
    return tuple({(id(slot.holder), slot.name): slot for slot in (*find_slots(modules), *call.captured)}.values())


def align(reference: Call, subject: Call) -> Call:
    """Give the reference's tensors the names of their counterparts: the same object, name, or values."""
    free = dict(subject.tensors)
    names: dict[str, str] = {}
    tests: tuple[Callable[[str, torch.Tensor, str, torch.Tensor], bool], ...] = (
        lambda _, ours, __, theirs: ours is theirs,
        lambda name, ours, other, theirs: name == other and ours.shape == theirs.shape and _is_state(name),
        lambda _, ours, __, theirs: ours.requires_grad and theirs.requires_grad and same_bits(ours, theirs),
    )
    for matches in tests:
        for name, tensor in reference.tensors.items():
            if name not in names:
                found = next((other for other, theirs in free.items() if matches(name, tensor, other, theirs)), None)
                if found is not None:
                    names[name] = found
                    del free[found]
    tensors = {names.get(name, f"the reference's {name}"): tensor for name, tensor in reference.tensors.items()}
    return dataclasses.replace(reference, tensors=tensors, resident=frozenset())


def _is_state(name: str) -> bool:
    return name.startswith(("parameter", "buffer"))


@dataclass(frozen=True)
class Rules:
    """What a result is held to.

    Attributes:
        allowances: The names of those that the judge may use; None stands for all.
        operand_bits: How the device shortened fp32 operands; None asks the device under test.
    """

    standard: Standard = field(default_factory=Default)
    allowances: frozenset[str] | None = None
    operand_bits: OperandBits | None = None

    def allows(self, name: str) -> bool:
        return self.allowances is None or name in self.allowances


@dataclass(frozen=True, eq=False)
class Case:
    """One input to check.

    Attributes:
        is_test: The function is a test that builds its own tensors; only what it returns counts.
        values: Tensors that a probe puts in the place of the callers' own, by name.
        numbers: Sizes that a probe changed, for the arguments and attributes that repeat them: old to new.
        shape_upstream: Changes each upstream gradient after it is drawn.
        extreme: The values are far from ordinary, so the backward pass is left out if the forward pass overflows.
        undefined: Tells, from the reference's values and the device's, which of them have no single right answer.
        scratch: The inputs that may hold anything after the call.
        port: Entered around the device's runs alone.
        reach: What the code of each side can reach, by whether that is the device; filled in by its first run.
        cached: What the device's runs have put in caches. They share that, as the calls of a program do.
    """

    subject: Call
    reference: Call
    random_state: RandomState
    seed: int
    rules: Rules = field(default_factory=Rules)
    gradients: bool = True
    is_test: bool = False
    values: Mapping[str, torch.Tensor] = field(default_factory=dict)
    numbers: Mapping[int, int] = field(default_factory=dict)
    shape_upstream: Callable[[torch.Tensor], torch.Tensor] = lambda gradient: gradient
    extreme: bool = False
    undefined: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    scratch: frozenset[str] = frozenset()
    port: Context = contextlib.nullcontext
    reach: dict[bool, Reach] = field(default_factory=dict)
    cached: Entries = field(default_factory=list)

    @cached_property
    def inputs(self) -> dict[str, torch.Tensor]:
        """The subject's tensors, as they are before the call."""
        return {name: self.values.get(name, tensor) for name, tensor in self.subject.tensors.items()}

    @cached_property
    def shared(self) -> list[str]:
        """The names of the tensors that both sides have."""
        return [name for name in self.subject.tensors if name in self.reference.tensors]

    @cached_property
    def compared(self) -> list[str]:
        """Those of them whose changes are compared."""
        return [name for name in self.shared if name not in self.scratch]

    @property
    def is_same_code(self) -> bool:
        return self.reference.function is self.subject.function

    @property
    def is_recorded(self) -> bool:
        return bool(getattr(self.reference.function, MARK, False))

    def with_values(self, values: Mapping[str, torch.Tensor], **changes: Any) -> Case:
        return dataclasses.replace(self, values={**self.values, **values}, **changes)
