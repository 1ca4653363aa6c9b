"""Running one call on one side, forward and backward, on copies."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import unittest
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import torch

from npu_testkit._base import walker
from npu_testkit._base.errors import DeviceError
from npu_testkit._base.operands import tensors_in
from npu_testkit._base.user_code import is_interruption
from npu_testkit._device.selection import backend
from npu_testkit._execution import caches, graph
from npu_testkit._execution.bits import differs, from_array, is_numeric_array, on_host, overwrite, same_bits
from npu_testkit._execution.captured import holding
from npu_testkit._execution.case import THIS_SIDE, Case, with_patches
from npu_testkit._execution.collectives import CollectiveError, refuse_collectives
from npu_testkit._execution.copying import CPU, copy_tensors, dress_like, is_dense, storage_key, substitute
from npu_testkit._execution.interception import leaving_no_mode
from npu_testkit._execution.precision import computing_in
from npu_testkit._execution.reach import Reach
from npu_testkit._execution.record import AFTER, Output, Record, Values
from npu_testkit._execution.recorded import GoldenError
from npu_testkit._execution.setting import UPSTREAM, NotApplicableError, Placed, Setting
from npu_testkit._execution.state_changes import Watch
from npu_testkit._execution.undefined import mask_of
from npu_testkit._execution.widening import Widening
from npu_testkit._sim.triton import switches

running_side = contextvars.ContextVar[Literal["device", "reference"] | None]("running_side", default=None)
"""Set inside a function that a check is running, where a nested @dual_execution function must just play its part."""


def let_through(error: Exception) -> None:
    """Raise an error again if it says nothing about whether a side accepts its input."""
    if isinstance(error, (unittest.SkipTest, GoldenError, CollectiveError, DeviceError)) or is_interruption(error):
        raise error


@contextlib.contextmanager
def running_as(*, on_device: bool) -> Iterator[None]:
    token = running_side.set("device" if on_device else "reference")
    try:
        # Else a card runs backward in another thread, where a checkpoint's second forward pass sees no side.
        with torch.autograd.set_multithreading_enabled(False), switches.watch() as launches:
            yield
        for fault in launches.faults[:1]:
            fault.args = (f"{fault}\nThe code under test caught this error, but a card raises none there.",)
            raise fault
    finally:
        running_side.reset(token)


@contextlib.contextmanager
def catching(*, on_device: bool) -> Iterator[list[Exception]]:
    """Yield a list that gets what the block raises. Nothing goes on once the device has stopped."""
    errors: list[Exception] = []
    try:
        yield errors
    except Exception as error:
        let_through(error)
        if on_device:
            backend().require_alive(error)
        errors.append(error)


@contextlib.contextmanager
def optional_run(*, on_device: bool = False) -> Iterator[list[Exception]]:
    """Go on if a run of our own choosing raises: the user's code may take only what it was written for."""
    with catching(on_device=on_device) as errors, backend().collect_findings():
        yield errors


def watch(
    case: Case, mode: Any, *, on_device: bool, upstream: Values | None = None, setting: Setting | None = None
) -> Run | None:
    """Make an optional run under a mode, and return it if it ended. Without `upstream` it is the forward pass."""
    with optional_run(on_device=on_device):
        run = Run(case, dataclasses.replace(setting or Setting(), context=lambda: mode), on_device=on_device)
        run.forward()
        if upstream:
            run.backward(upstream)
        return run
    return None


def _is_fresh(tensor: torch.Tensor) -> bool:
    """Tell whether an operator made the tensor and nothing has written to it since, not even through numpy."""
    if isinstance(storage_key(tensor), int) or tensor.is_inference():
        return False
    return not tensor._version and tensor.untyped_storage().resizable()


def _with_numbers(value: Any, numbers: Mapping[int, int]) -> Any:
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_with_numbers(item, numbers) for item in value])
    return numbers.get(value, value) if type(value) is int else value


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Floats come in another order, and a little smaller. Integers may be indices, and stay."""
    values = on_host(tensor, copy=True)
    if values.is_floating_point() and values.itemsize > 1:
        values = (values.roll(1, 0) if values.dim() else values) * 0.75
    return values.to(tensor.device).requires_grad_(tensor.requires_grad).clone()


@contextlib.contextmanager
def _refusal_means_not_applicable(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        let_through(error)
        raise NotApplicableError(f"{what} raises {type(error).__name__}") from error


class Run:
    """One side's copy of a call. Call `forward`, then `backward` if gradients are wanted, then `finish`.

    Attributes:
        function: The copy of the function or module.
        outputs: The tensors that it returned, by path.
        record: What has happened so far.
    """

    def __init__(self, case: Case, setting: Setting, *, on_device: bool) -> None:
        self._call = case.subject if on_device else case.reference
        self._case, self._setting, self._on_device = case, setting, on_device
        self._device = backend().device if on_device else CPU
        self._placed: dict[str, Placed] = {}
        self._sent: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self.record, self.outputs = Record(), dict[str, torch.Tensor]()
        self._cached = case.cached if on_device else []
        with case.port() if on_device else contextlib.nullcontext():  # it may patch the very objects that are copied
            self._leaves = self._copy_inputs()
            self._inputs = {
                name: leaf if self._call.tensors[name].is_leaf or not leaf.requires_grad else graph.alias(leaf, leaf)
                for name, leaf in self._leaves.items()
            }
            self._captured = self._call.captured if case.port is contextlib.nullcontext else with_patches(self._call)
            self.function, self._args, self._kwargs, self._held = self._bind()
            if on_device not in case.reach:
                case.reach[on_device] = Reach([self._call.function, *self._call.args, *self._call.kwargs.values()])

    def forward(self) -> Any:
        watch = self._watch()
        if self._setting.restarts_random:
            self._case.random_state.restore()
        self._setting.start()
        with self.entered():
            # In a program, earlier work of the current stream makes the inputs, and later work reads the results.
            note_use = backend().note_use if self._on_device else lambda *_, **__: None
            note_use(self._inputs.values(), "the caller, as an input,", writes=True)
            result = self.function(*self._args, **self._kwargs)
            if self._setting.calls_again:
                self._call_on_other_values()
            parts = walker.parts(result, "output")
            note_use(tensors_in(*parts.values()), "the caller, as a result,", writes=False)
        self._record_outputs(parts)
        successors, others = watch.changes(self._inputs)
        self.record.replaced = {name: self._differs(name) for name in successors}
        if not self._case.is_recorded:  # a golden does not replay assignments
            self._inputs.update(successors)
        self.record.state_changes = self._snapshots(others)
        return result

    def _call_on_other_values(self) -> None:
        arguments = tensors_in(self._args, self._kwargs)
        others = {id(each): _other_values(each) for each in arguments if is_dense(each)}
        args, kwargs = substitute((self._args, self._kwargs), others)
        with _refusal_means_not_applicable("a second call"):
            self.function(*args, **kwargs)

    def launch_only(self) -> None:
        """Make a forward and a backward pass, and look at no result."""
        with self.entered():
            outputs = walker.tensors(self.function(*self._args, **self._kwargs)).values()
            leaves = [leaf for leaf in self._leaves.values() if leaf.requires_grad and leaf.is_leaf]
            if leaves and (tracked := [each for each in outputs if each.requires_grad]):
                graph.gradients_of(tracked, leaves, list(map(torch.empty_like, tracked)))

    def backward(self, upstream: Mapping[str, torch.Tensor]) -> None:
        """Send these gradients into the outputs that take one."""
        targets = {name: leaf for name, leaf in self._leaves.items() if leaf.requires_grad and leaf.is_leaf}
        paths = [path for path, output in self.outputs.items() if targets and output.requires_grad and path in upstream]
        gradients: tuple[torch.Tensor | None, ...] = (None,) * len(targets)
        if sent := [self._place_upstream(path, upstream[path]) for path in paths]:
            passed = functools.partial(graph.gradients_of, [self.outputs[path] for path in paths], [*targets.values()])
            with self.entered(), contextlib.ExitStack() as stack:
                if self._setting.retains_graph:
                    stack.enter_context(_refusal_means_not_applicable("a second backward pass"))
                    passed([each.clone() for each in sent], retain_graph=True)
                gradients = passed(sent)
        self._sent = {path: (upstream[path], gradient) for path, gradient in zip(paths, sent, strict=True)}
        self.record.gradients = {
            name: None if gradient is None else on_host(gradient)
            for name, gradient in zip(targets, gradients, strict=True)
        }

    def finish(self, changed: Collection[str] | None = None) -> Record:
        """Read the inputs back. If it is known which of them change, only those that torch saw written are added."""
        record, inputs, is_known = self.record, self._inputs, changed is not None
        record.placed = {name: placed.surroundings_intact() for name, placed in self._placed.items()}
        for name in () if self._case.is_test else self._case.compared:
            may_differ = not is_known or inputs[name]._version or name in record.replaced
            self._note_undefined(AFTER.format(name), inputs[name])
            if (
                name in (changed or ())
                or AFTER.format(name) in record.undefined
                or (may_differ and self._differs(name))
            ):
                record.after[name] = on_host(inputs[name])
        for name, leaf in () if self._case.is_test else self._leaves.items():
            if leaf.is_leaf and leaf.grad is not None:
                record.stored_gradients[name] = on_host(leaf.grad)
        record.upstream = {
            path: bool(self._on_device or sent._version) and not same_bits(on_host(sent).to(drawn.dtype), drawn)
            for path, (drawn, sent) in self._sent.items()
        }
        return record

    def holding(self) -> contextlib.AbstractContextManager[None]:
        return holding(self._captured, self._held)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put in place what the copy needs while its code runs."""
        with leaving_no_mode(), contextlib.ExitStack() as stack:
            for context in self._contexts():
                if type(context) is not contextlib.nullcontext:
                    stack.enter_context(context)
            yield
        if self._on_device:
            backend().synchronize()

    def _contexts(self) -> Iterator[contextlib.AbstractContextManager[object]]:
        """Each is made once those before it are entered."""
        yield running_as(on_device=self._on_device)
        if self._captured:
            yield self.holding()
        if self._on_device:
            yield self._case.port()
        else:
            yield refuse_collectives("reference")
            yield from computing_in(self._setting.dtypes)
        if self._case.is_test and self._setting.dtypes:
            yield Widening(self._setting, self.record.widened)
        if (reach := self._case.reach[self._on_device]).places:
            yield caches.private(reach, self._cached)
        yield self._setting.context()

    def _note_undefined(self, label: str, tensor: torch.Tensor) -> None:
        if not self._on_device and (mask := mask_of(tensor)) is not None:
            self.record.undefined[label] = mask

    def _differs(self, name: str) -> bool:
        return differs(self._inputs[name], self._sources[name])

    def _copy_inputs(self) -> dict[str, torch.Tensor]:
        case, call, setting = self._case, self._call, self._setting
        sources = self._sources = {name: case.values.get(name, tensor) for name, tensor in call.tensors.items()}
        for name in case.shared:
            if sources[name].dtype != case.inputs[name].dtype:  # a reference module kept in another precision
                sources[name] = sources[name].detach().cpu().to(case.inputs[name].dtype)
        homes = {name: source.device if name in call.resident else self._device for name, source in sources.items()}
        copies: dict[str, torch.Tensor] = {}
        for name, placement in setting.placements.items():
            if name in sources:
                dtype = setting.dtypes.get(sources[name].dtype, sources[name].dtype)
                self._placed[name] = placement(on_host(sources[name]).to(dtype), homes.pop(name))
                copies[name] = self._placed[name].tensor
        for device in set(homes.values()):
            names = [name for name, home in homes.items() if home == device]
            copied = copy_tensors([sources[name] for name in names], device, setting.dtypes)
            copies.update(zip(names, copied, strict=True))
        spared = {name for name, tensor in call.tensors.items() if id(tensor) in setting.spared}
        for name, copy in ((name, copy) for name, copy in copies.items() if name not in spared):
            if setting.perturb and is_dense(copy) and copy.numel() and (copy.is_floating_point() or copy.is_complex()):
                overwrite(copy, setting.perturb(on_host(copy), sources[name].dtype, call.tensors[name].requires_grad))
        leaves = {name: dress_like(original, copies[name]) for name, original in call.tensors.items()}
        for name in spared if case.gradients or case.is_test else leaves:
            leaves[name].requires_grad_(False)
        return leaves

    def _bind(self) -> tuple[Any, tuple[Any, ...], dict[str, Any], tuple[Any, ...]]:
        call, numbers = self._call, self._case.numbers
        replacements: dict[int, object] = {id(call.tensors[name]): tensor for name, tensor in self._inputs.items()}
        replacements[id(THIS_SIDE)] = self._device
        held = tuple(slot.get() for slot in self._captured)
        own = () if self._case.is_test else (*call.args, *call.kwargs.values())  # a test's fixtures are not inputs
        function, args, kwargs, held = substitute((call.function, call.args, call.kwargs, held), replacements, own=own)
        if numbers:
            args = _with_numbers(args, numbers)
            kwargs = {key: _with_numbers(value, numbers) for key, value in kwargs.items()}
            for module in walker.modules([function, args, kwargs, held]):
                vars(module).update({key: _with_numbers(value, numbers) for key, value in vars(module).items()})
        if self._on_device:
            for module in walker.outermost_modules([function, args, kwargs, held]):
                self._place_module(module)
        return function, args, kwargs, held

    def _place_module(self, module: torch.nn.Module) -> None:
        """The device may recast weights. Those that the setting has laid out must stay as they are."""
        placed = {id(self._inputs[name]) for name in self._placed}
        kept = [(each, each.data) for each in (*module.parameters(), *module.buffers()) if id(each) in placed]
        for tensor, laid_out in kept:
            tensor.data = on_host(laid_out).contiguous().to(laid_out.device, copy=True)
        backend().place_module(module)
        for tensor, laid_out in kept:
            tensor.data = laid_out

    def _watch(self) -> Watch:
        if self._case.is_test:
            return Watch({}, None)
        given: dict[object, Any] = dict((*enumerate(self._call.args), *self._call.kwargs.items()))
        own = (*enumerate(self._args), *self._kwargs.items())
        copied = {f"argument {key}": value for key, value in own if value is not given[key]}
        return Watch(copied, [self.function, self._held])

    def _record_outputs(self, returned: dict[str, Any]) -> None:
        record = self.record
        record.types = {path: type(value).__name__ for path, value in returned.items()}
        record.results = self._snapshots(returned)
        record.others = {path: value for path, value in returned.items() if path not in record.results}
        self.outputs = {path: value for path, value in returned.items() if isinstance(value, torch.Tensor)}
        keys = {name: storage_key(self._inputs[name]) for name in self._case.compared if self._inputs[name].numel()}
        firsts: dict[object, str] = {}
        for path, tensor in self.outputs.items():
            self._note_undefined(path, tensor)
            key = storage_key(tensor)
            storage = None if isinstance(key, int) else firsts.setdefault(key, path)
            record.tensors[path] = Output(
                tensor.device,
                tensor.layout,
                tensor.requires_grad and not tensor.is_nested,
                tuple(name for name, other in keys.items() if other == key),
                storage,
                int(tensor.storage_offset()) * tensor.itemsize if storage else 0,
            )
        own = set(map(id, self._leaves.values()))
        behind = graph.leaves_behind(self.outputs.values())
        record.outside_leaves = {key: leaf for key, leaf in behind.items() if key not in own}

    def _place_upstream(self, path: str, values: torch.Tensor) -> torch.Tensor:
        output = self.outputs[path]
        if self._setting.perturb and values.numel():
            values = self._setting.perturb(values.to(output.dtype), values.dtype, False)
        if placement := self._setting.placements.get(UPSTREAM):
            try:
                placed = self._placed[f"{UPSTREAM} of {path}"] = placement(values.to(output.dtype), output.device)
            except NotApplicableError as reason:  # it may suit another output
                self.record.not_placed = str(reason)
            else:
                return placed.tensor
        return values.to(output.device, output.dtype, copy=True)

    def _snapshots(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {path: snapshot for path, value in values.items() if (snapshot := self._snapshot(value)) is not None}

    def _snapshot(self, value: Any) -> torch.Tensor | None:
        """Copy, because a function may hand out one buffer on every call, and on both sides."""
        if isinstance(value, torch.Tensor):
            return on_host(value, copy=self._on_device or not _is_fresh(value))
        if is_numeric_array(value):
            return from_array(value)
        if isinstance(value, float):  # most likely `.item()`, which has only its tensor's precision
            is_double = any(tensor.dtype == torch.float64 for tensor in self._inputs.values())
            return torch.tensor(value, dtype=torch.float64 if is_double else torch.float32, device=CPU)
        if isinstance(value, complex) or (isinstance(value, int) and abs(value) < 2**63):
            return torch.tensor(value, device=CPU)
        return None
