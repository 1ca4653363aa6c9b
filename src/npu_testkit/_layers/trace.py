"""What the reference's run leaves behind: its module calls, and the values that crossed their boundaries."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from npu_testkit._execution.record import Record

Phase = Literal["forward", "backward"]


class Role(enum.Enum):
    """What a value is to its call. The text describes it, given its path."""

    INPUT = "{}"
    OUTPUT = "{} "
    CHANGED = "{} after the call"
    BUFFER = "buffer {}"
    UPSTREAM = "gradient of {} "
    INPUT_GRADIENT = "gradient of {}"
    PARAMETER_GRADIENT = "gradient of parameter {}"

    @property
    def phase(self) -> Phase:
        return "backward" if self in (Role.UPSTREAM, Role.INPUT_GRADIENT, Role.PARAMETER_GRADIENT) else "forward"


@dataclass(eq=False)
class Call:
    """One call of a module.

    Attributes:
        key: The caller's key, the module's name, and how often that caller had called it before.
        recomputed: Whether gradient checkpointing made this call, during backward.
        own_gradients: Whether its share of its parameters' gradients is kept apart.
        arguments: Its `args` and `kwargs`, holding the recorded inputs.
        repeats: For a tensor that appears twice among its inputs or outputs, the first path by each path.
        differentiable: The paths of the inputs and outputs that required a gradient.
    """

    key: int
    name: str
    parent: Call | None
    recomputed: bool
    own_gradients: bool = True
    arguments: Any = None
    repeats: dict[str, str] = field(default_factory=dict)
    differentiable: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Value:
    """A tensor of the reference's, with its place in the order of events."""

    call: Call
    role: Role
    path: str
    tensor: torch.Tensor
    order: float

    @property
    def key(self) -> tuple[Call, Role, str]:
        return self.call, self.role, self.path

    @property
    def producer(self) -> Call:
        """The call whose own code computed this value."""
        from_outside = self.role in (Role.INPUT, Role.UPSTREAM)
        return self.call.parent if from_outside and self.call.parent else self.call

    def describe(self) -> str:
        text = self.role.value.format(self.path).rstrip()
        return text if self.producer is self.call else f"{text} of {self.call.name}"


@dataclass
class Trace:
    """The whole run.

    Attributes:
        calls: In the order in which they began, by the caller's key, the module's name and the occurrence.
        values: By call and role, then by path.
        other_gradients: By parameter name, the part of its gradient that is in no call's `PARAMETER_GRADIENT`.
        other_buffers: After the forward pass, those of the modules that were never called.
        extras: What the model returned besides ordinary tensors in containers: numbers, the contents of caches.
        draws: Random tensors, by call, function and occurrence.
        record: The forward pass of the model as a whole.
    """

    calls: dict[tuple[int, str, int], Call] = field(default_factory=dict)
    values: dict[tuple[Call, Role], dict[str, Value]] = field(default_factory=dict)
    other_gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    other_buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    draws: dict[tuple[int, str, int], torch.Tensor] = field(default_factory=dict)
    record: Record = field(default_factory=Record)
    event_count: int = 0

    @property
    def root(self) -> Call:
        return next(iter(self.calls.values()))

    def of(self, call: Call, role: Role) -> dict[str, Value]:
        return self.values.get((call, role), {})

    def add(self, call: Call, role: Role, path: str, tensor: torch.Tensor) -> None:
        self.event_count += 1
        self.values.setdefault((call, role), {})[path] = Value(call, role, path, tensor, self.event_count)
