"""Running one call on one side, forward and backward, on copies."""

from __future__ import annotations

import contextlib
import contextvars
import unittest
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution import graph, tree
from npu_testkit._execution.bits import from_array, is_numeric_array, on_host, same_bits
from npu_testkit._execution.captured import holding
from npu_testkit._execution.case import THIS_SIDE, Call, Case
from npu_testkit._execution.copying import CPU, copy_tensors, dress_like, storage_key, substitute
from npu_testkit._execution.recorded import GoldenError
from npu_testkit._execution.state_changes import Watch

UPSTREAM = "the upstream gradient"
NEVER_CAUGHT = (unittest.SkipTest, GoldenError)
"""Exceptions that say nothing about whether a side accepts its input."""

running_side = contextvars.ContextVar[Literal["device", "reference"] | None]("running_side", default=None)
"""Set inside a function that a check is running, where a nested @dual_execution function must just play its part."""

Context = Callable[[], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def running_as(*, on_device: bool) -> Iterator[None]:
    token = running_side.set("device" if on_device else "reference")
    try:
        yield
    finally:
        running_side.reset(token)


class NotApplicableError(Exception):
    """A variant cannot be tried. The message says why."""


class Placed(NamedTuple):
    """A tensor as a probe laid it out, with a test of whether the memory around it is as it was."""

    tensor: torch.Tensor
    surroundings_intact: Callable[[], bool] = lambda: True


Placement = Callable[[torch.Tensor, torch.device], Placed]


@dataclass(frozen=True)
class Setting:
    """How a side runs.

    Attributes:
        dtypes: Conversions of the inputs.
        placements: Layouts for inputs by name, and for `UPSTREAM`.
        context: Entered around the forward pass and around the backward pass.
        start: Called just before the forward pass.
        restarts_random: Every stream starts from where the check began.
    """

    dtypes: Mapping[torch.dtype, torch.dtype] = field(default_factory=dict)
    placements: Mapping[str, Placement] = field(default_factory=dict)
    context: Context = contextlib.nullcontext
    start: Callable[[], None] = lambda: None
    restarts_random: bool = True


class _Identity(torch.autograd.Function):
    """The same memory as a leaf, but not a leaf, so that it may be changed in place as the caller's tensor may."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


_intermediate: Callable[[torch.Tensor], torch.Tensor] = _Identity.apply


def _is_fresh(tensor: torch.Tensor) -> bool:
    """Tell whether an operator made the tensor and nothing has written to it since, not even through numpy."""
    if isinstance(storage_key(tensor), int) or tensor.is_inference():
        return False
    return not tensor._version and tensor.untyped_storage().resizable()


def _with_numbers(value: Any, numbers: Mapping[int, int]) -> Any:
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_with_numbers(item, numbers) for item in value])
    return numbers.get(value, value) if type(value) is int else value


class Run:
    """The forward pass, made on construction, and the backward pass on request.

    Attributes:
        inputs: This side's tensors by name, as they are now.
        outputs: What the function returned, by path.
        results: A snapshot of the tensors, arrays and numbers among the outputs, as CPU tensors.
        replaced: The inputs in whose place the function put another tensor, which `inputs` then holds.
        leftovers: A snapshot of what else it stored in its arguments and modules, by place.
        aliases: For each output, the inputs whose storage it shares.
        gradients: By input; None for one that no gradient reached.
    """

    def __init__(self, case: Case, setting: Setting, *, on_device: bool) -> None:
        self._call: Call = case.subject if on_device else case.reference
        self._case, self._setting, self._on_device = case, setting, on_device
        self._device = backend().device if on_device else CPU
        self.placed: dict[str, Placed] = {}
        self.not_placed = "no gradient was sent"
        self.upstream: dict[str, torch.Tensor] = {}
        self.gradients: dict[str, torch.Tensor | None] = {}
        self.leaves = self._copy_inputs()
        originals = self._call.tensors
        self.inputs = {
            name: leaf if originals[name].is_leaf or not leaf.requires_grad else _intermediate(leaf)
            for name, leaf in self.leaves.items()
        }
        function, args, kwargs, self._held = self._bind()
        self._alive = function, args, kwargs  # a backward hook has only a weak reference to its module
        watch = self._watch(function, args, kwargs)
        if setting.restarts_random:
            case.random_state.restore()
        setting.start()
        with self._entered():
            result = function(*args, **kwargs)
        self.outputs = tree.leaves(result, "output")
        self.results = {
            path: snapshot for path, value in self.outputs.items() if (snapshot := self._snapshot(value)) is not None
        }
        keys = {name: storage_key(tensor) for name, tensor in self.inputs.items() if tensor.numel()}
        self.aliases = {
            path: [name for name in case.shared if keys.get(name) == key]
            for path, key in ((path, storage_key(tensor)) for path, tensor in self.output_tensors().items())
        }
        successors, others = watch.changes(self.inputs)
        self.replaced = {name: self.inputs[name] for name in successors}
        if not case.is_recorded:  # a recording does not replay assignments
            self.inputs.update(successors)
        self.leftovers = {
            place: snapshot for place, value in others.items() if (snapshot := self._snapshot(value)) is not None
        }

    def output_tensors(self) -> dict[str, torch.Tensor]:
        return {path: value for path, value in self.outputs.items() if isinstance(value, torch.Tensor)}

    def differentiable(self) -> list[str]:
        return [path for path, tensor in self.output_tensors().items() if tensor.requires_grad]

    def stored_gradients(self) -> dict[str, torch.Tensor]:
        """Return what the inputs hold in `.grad`, as a function that runs its own backward pass leaves it."""
        leaves = {} if self._case.is_test else self.leaves
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.is_leaf and leaf.grad is not None}

    def backward(self, upstream: Mapping[str, torch.Tensor]) -> None:
        """Send these gradients into the outputs that take one."""
        targets = {name: leaf for name, leaf in self.leaves.items() if leaf.requires_grad and leaf.is_leaf}
        for path in self.differentiable():
            if path in upstream and targets:
                self.upstream[path] = self._place_upstream(path, upstream[path])
        gradients: tuple[torch.Tensor | None, ...] = (None,) * len(targets)
        if self.upstream:
            outputs = [self.outputs[path] for path in self.upstream]
            with self._entered():
                gradients = graph.gradients_of(outputs, list(targets.values()), list(self.upstream.values()))
        for name, gradient in zip(targets, gradients, strict=True):
            self.gradients[name] = None if gradient is None else on_host(gradient)

    def _copy_inputs(self) -> dict[str, torch.Tensor]:
        case, call = self._case, self._call
        sources = {name: case.values.get(name, tensor) for name, tensor in call.tensors.items()}
        for name in case.shared:
            if sources[name].dtype != case.inputs[name].dtype:  # a reference module kept in another precision
                sources[name] = sources[name].detach().cpu().to(case.inputs[name].dtype)
        homes = {name: source.device if name in call.resident else self._device for name, source in sources.items()}
        copies: dict[str, torch.Tensor] = {}
        for name, placement in self._setting.placements.items():
            if name in sources and name not in case.widened:
                dtype = self._setting.dtypes.get(sources[name].dtype, sources[name].dtype)
                self.placed[name] = placement(on_host(sources[name]).to(dtype), homes.pop(name))
                copies[name] = self.placed[name].tensor
        for name in case.widened & homes.keys():
            copies[name] = sources[name].to(homes.pop(name), copy=True)
        for device in set(homes.values()):
            names = [name for name, home in homes.items() if home == device]
            copied = copy_tensors([sources[name] for name in names], device, self._setting.dtypes)
            copies.update(zip(names, copied, strict=True))
        leaves = {name: dress_like(original, copies[name]) for name, original in call.tensors.items()}
        if not case.gradients and not case.is_test:
            for leaf in leaves.values():
                leaf.requires_grad_(False)
        return leaves

    def _bind(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], tuple[Any, ...]]:
        call, numbers = self._call, self._case.numbers
        replacements: dict[int, object] = {id(call.tensors[name]): tensor for name, tensor in self.inputs.items()}
        replacements[id(THIS_SIDE)] = self._device
        held = tuple(slot.get() for slot in call.captured)
        own = () if self._case.is_test else (*call.args, *call.kwargs.values())  # a test's fixtures are not inputs
        function, args, kwargs, held = substitute((call.function, call.args, call.kwargs, held), replacements, own=own)
        if numbers:
            args = _with_numbers(args, numbers)
            kwargs = {key: _with_numbers(value, numbers) for key, value in kwargs.items()}
            for module in tree.modules([function, args, kwargs, held]):
                vars(module).update({key: _with_numbers(value, numbers) for key, value in vars(module).items()})
        return function, args, kwargs, held

    def _watch(self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Watch:
        if self._case.is_test:
            return Watch({}, None)
        given: dict[object, Any] = dict((*enumerate(self._call.args), *self._call.kwargs.items()))
        copied = {
            f"argument {key}": value for key, value in (*enumerate(args), *kwargs.items()) if value is not given[key]
        }
        return Watch(copied, [function, self._held])

    def _place_upstream(self, path: str, values: torch.Tensor) -> torch.Tensor:
        output = self.outputs[path]
        if placement := self._setting.placements.get(UPSTREAM):
            try:
                placed = self.placed[f"{UPSTREAM} of {path}"] = placement(values.to(output.dtype), output.device)
            except NotApplicableError as reason:  # it may suit another output
                self.not_placed = str(reason)
            else:
                return placed.tensor
        return values.to(output.device, output.dtype, copy=True)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        with running_as(on_device=self._on_device), holding(self._call.captured, self._held), self._setting.context():
            yield
        if self._on_device:
            backend().synchronize()

    def _snapshot(self, value: Any) -> torch.Tensor | None:
        """Copy, because a function may hand out one buffer on every call, and on both sides."""
        if isinstance(value, torch.Tensor):
            return on_host(value, copy=self._on_device or not _is_fresh(value))
        if is_numeric_array(value):
            return from_array(value)
        if isinstance(value, float):  # most likely `.item()`, which has only its tensor's precision
            is_double = any(tensor.dtype == torch.float64 for tensor in self.inputs.values())
            return torch.tensor(value, dtype=torch.float64 if is_double else torch.float32, device=CPU)
        if isinstance(value, complex) or (isinstance(value, int) and abs(value) < 2**63):
            return torch.tensor(value, device=CPU)
        return None


def call_on_device(call: Call, *, connected: bool, changed: Collection[str]) -> Any:
    """Make the call for real. Tensors that are elsewhere are copied; if `connected`, gradients flow back to them.

    Those named in `changed` are then given the values of their copies.
    """
    device = backend().device
    away = [tensor for name, tensor in call.tensors.items() if name not in call.resident and tensor.device != device]
    parts = call.function, call.args, call.kwargs, [slot.get() for slot in call.captured]
    moved = {id(each): each.to(device) if connected else dress_like(each, each.detach().to(device)) for each in away}
    if away:
        parts = substitute(parts, moved)
    function, args, kwargs, held = parts
    with running_as(on_device=True), holding(call.captured, held) if away else contextlib.nullcontext():
        result = function(*args, **kwargs)
    for name, tensor in call.tensors.items():
        if name in changed and id(tensor) in moved and not same_bits(tensor, moved[id(tensor)]):
            _write_back(tensor, moved[id(tensor)], connected=connected)
    return result


def _write_back(tensor: torch.Tensor, values: torch.Tensor, *, connected: bool) -> None:
    base = tensor if tensor._base is None else tensor._base
    tracked = connected and torch.is_grad_enabled() and not (base.is_leaf and base.requires_grad)
    with torch.inference_mode() if tensor.is_inference() else torch.set_grad_enabled(tracked):
        if tensor.shape != values.shape:  # an `out=` argument, or `t_()`
            tensor.data = torch.empty(values.shape, dtype=tensor.dtype, device=tensor.device)
        tensor.copy_(values.to(tensor.device))
