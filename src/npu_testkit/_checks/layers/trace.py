"""What the reference's run leaves behind: its module calls, and the values that crossed their boundaries."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch

from npu_testkit._execution.record import Record
from npu_testkit._storage.shards import StoredTensor

Phase = Literal["forward", "backward"]
Source = torch.Tensor | StoredTensor
"""Values on the CPU, in memory or in a file."""
Store = Callable[[torch.Tensor], Source]


def load(source: Source) -> torch.Tensor:
    return source if isinstance(source, torch.Tensor) else source.load()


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
        repeats: For a tensor that appears twice among its inputs or outputs, the first path by each path.
        differentiable: The paths of the inputs and outputs that required a gradient.
    """

    key: int
    name: str
    parent: Call | None
    recomputed: bool
    own_gradients: bool = True
    repeats: dict[str, str] = field(default_factory=dict)
    differentiable: set[str] = field(default_factory=set)


Key = tuple[Call, Role, str]


@dataclass(eq=False)
class Value:
    """A tensor of the reference's, with its place in the order of events."""

    call: Call
    role: Role
    path: str
    source: Source
    order: float
    _loaded: weakref.ref[torch.Tensor] | None = field(default=None, init=False, repr=False)

    @property
    def tensor(self) -> torch.Tensor:
        """The same object for as long as anyone holds it."""
        if isinstance(self.source, torch.Tensor):
            return self.source
        if self._loaded is None or (tensor := self._loaded()) is None:
            tensor = self.source.load()
            self._loaded = weakref.ref(tensor)
        return tensor

    @property
    def key(self) -> Key:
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
        other_buffers: By name, after the forward pass, those of modules that were never called, and changed weights.
        extras: What the model returned besides ordinary tensors in containers: numbers, the contents of caches.
        draws: Random tensors, by call, function and occurrence.
        turned_off: The functions whose drawing could only be turned off.
        aliases: For a recording that tells it, whether each result shares memory with an input or a weight.
        dtype: That of most of the reference's weights.
        record: The forward pass of the model as a whole.
    """

    calls: dict[tuple[int, str, int], Call] = field(default_factory=dict)
    values: dict[tuple[Call, Role], dict[str, Value]] = field(default_factory=dict)
    other_gradients: dict[str, Source] = field(default_factory=dict)
    other_buffers: dict[str, Source] = field(default_factory=dict)
    extras: dict[str, Source] = field(default_factory=dict)
    draws: dict[tuple[int, str, int], Source] = field(default_factory=dict)
    turned_off: set[str] = field(default_factory=set)
    aliases: dict[str, bool] | None = None
    dtype: torch.dtype = torch.float32
    record: Record = field(default_factory=Record)
    event_count: int = 0

    @property
    def root(self) -> Call:
        return next(iter(self.calls.values()))

    def of(self, call: Call, role: Role) -> dict[str, Value]:
        return self.values.get((call, role), {})

    def before(self, value: Value) -> torch.Tensor | None:
        """Return the earlier values of an input that the call changed in place, also where the call returns it."""
        changed = self.of(value.call, Role.CHANGED).values() if value.role is Role.OUTPUT else [value]
        paths = (each.path for each in changed if each.role is Role.CHANGED and each.source is value.source)
        return next((self.of(value.call, Role.INPUT)[path].tensor for path in paths), None)

    def add(self, call: Call, role: Role, path: str, source: Source) -> None:
        self.event_count += 1
        self.values.setdefault((call, role), {})[path] = Value(call, role, path, source, self.event_count)
