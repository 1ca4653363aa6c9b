"""Running a copy of a model, forward and backward, with a stop at every module boundary."""

from __future__ import annotations

import contextlib
import functools
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from npu_testkit._base import walker
from npu_testkit._checks.layers import boundaries
from npu_testkit._checks.layers.draws import SharedDraws
from npu_testkit._checks.layers.names import join
from npu_testkit._checks.layers.trace import Call, Role, Store, Trace, Value
from npu_testkit._execution.bits import differs, from_array, is_numeric_array, on_host
from npu_testkit._execution.copying import storage_key
from npu_testkit._execution.record import Record

Tensors = dict[str, torch.Tensor]

NO_CALLER = -1
UNMATCHED = -2


class ModelRun(Protocol):
    """A copy of a model and its arguments, such as the engine's `Run`."""

    function: Any

    def forward(self) -> Any: ...
    def finish(self) -> Record: ...
    def entered(self) -> contextlib.AbstractContextManager[None]: ...


class Walker(ABC):
    """One run. Subclasses say what happens to each value that crosses a boundary.

    Args:
        trace: The reference's run, to be written or followed.
        names: The modules to stop at. The code of any other counts as its caller's.
        tick: Called at each module call and each gradient.
        store: Keeps each random draw. Without it, those of the trace are used.
    """

    def __init__(
        self, trace: Trace, names: Collection[str], tick: Callable[[], None], store: Store | None = None
    ) -> None:
        self.trace = trace
        self.draws = SharedDraws(trace.draws, functools.partial(Walker._caller_key, weakref.proxy(self)), store)
        self._names, self._tick = names, tick
        self._stack: list[Call | None] = []
        self._occurrences: Counter[tuple[int, str]] = Counter()
        self._in_backward = False
        self._results: Tensors = {}
        self._shares: set[tuple[Call, str]] = set()

    @abstractmethod
    def _begin(self, key: tuple[int, str, int], module: nn.Module, inputs: Tensors) -> Call | None:
        """Return the call that is starting, or None to let it run unobserved."""

    @abstractmethod
    def _cross(self, call: Call, role: Role, tensors: Tensors, whole: Any) -> Tensors:
        """Handle the tensors in a call's arguments or result. Return those whose gradients are wanted, by path."""

    @abstractmethod
    def _after(self, call: Call, changed: Tensors, buffers: Tensors) -> None:
        """Handle what a call may have changed in place. `changed` holds the inputs that it did write to."""

    @abstractmethod
    def _gradient(self, call: Call, role: Role, path: str, gradient: torch.Tensor) -> torch.Tensor | None:
        """Handle a gradient, and return the one that travels on."""

    @abstractmethod
    def _upstream(self, path: str, output: torch.Tensor) -> torch.Tensor | None:
        """Return the gradient to send into an output of the model."""

    def _forward(self, run: ModelRun, dtype: torch.dtype) -> Tensors:
        """Return what the model's result holds besides ordinary tensors."""
        for parameter in run.function.parameters():
            parameter.grad = None
        return _extras(run.forward(), dtype)

    def _backward(self, run: ModelRun) -> None:
        self._in_backward = True
        pairs = [(output, self._upstream(path, output)) for path, output in self._results.items()]
        self._results = {}
        if driven := [(output, gradient) for output, gradient in pairs if gradient is not None]:
            with run.entered():
                torch.autograd.backward([output for output, _ in driven], [gradient for _, gradient in driven])

    @contextlib.contextmanager
    def _stopping_in(self, model: nn.Module) -> Iterator[None]:
        # Module.__call__ prefers this attribute. Unlike a hook it runs outside all of the module's own hooks, so that
        # what they do counts as the module's.
        modules = [(name, module) for name, module in model.named_modules() if name in self._names]
        for name, module in modules:
            vars(module)["_compiled_call_impl"] = functools.partial(self._call, name, module)
        try:
            yield
        finally:
            for _, module in modules:
                del vars(module)["_compiled_call_impl"]

    def _given(self, call: Call, path: str) -> Value | None:
        """Return the values that an input had when the call began, if they are known."""
        return self.trace.of(call, Role.INPUT).get(path)

    def _shares_draws(self) -> bool:
        return True

    def _caller_key(self) -> int:
        if not self._stack:
            return NO_CALLER
        return UNMATCHED if self._stack[-1] is None else self._stack[-1].key

    def _call(self, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._tick()
        caller = self._caller_key()
        key = (caller, name, self._occurrences[caller, name])
        self._occurrences[caller, name] += 1
        inputs = boundaries.find(args, "input") | boundaries.find(kwargs, "input")
        call = self._begin(key, module, inputs)
        sharing = self.draws if not self._stack and self._shares_draws() else contextlib.nullcontext()
        if call is not None:
            return self._observe(call, module, args, kwargs, inputs, sharing)
        with self._inside(None), sharing:
            return self._execute(None, module, args, kwargs)

    def _execute(self, call: Call | None, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    def _observe(self, call: Call, module: nn.Module, args: Any, kwargs: Any, inputs: Tensors, sharing: Any) -> Any:
        wanted = self._cross(call, Role.INPUT, inputs, (args, kwargs))
        aliases = self._gates(call, Role.INPUT_GRADIENT, wanted)
        originals = {id(aliases[id(tensor)]): tensor for tensor in wanted.values() if id(tensor) in aliases}
        given = {path: aliases.get(id(tensor), tensor) for path, tensor in inputs.items()}
        versions = {path: tensor._version for path, tensor in given.items()}
        if aliases:
            args, kwargs = boundaries.replace((args, kwargs), aliases)
        stored = walker.stored_tensors(module)
        with self._inside(call), self._own_parameters(call, module), sharing:
            output = self._execute(call, module, args, kwargs)

        outputs = boundaries.find(output, "output")
        changed = {
            path: tensor
            for path, tensor in given.items()
            if tensor._version != versions[path] or _differs(tensor, self._given(call, path))
        }
        results = self._cross(call, Role.OUTPUT, outputs, output)
        new = {path: each for path, each in walker.stored_tensors(module).items() if each is not stored.get(path)}
        buffers = {name: each for name, each in (module._buffers | new).items() if boundaries.is_ordinary(each)}
        self._after(call, changed, buffers)
        gated = self._gates(call, Role.UPSTREAM, results)
        if gated:
            output = boundaries.replace(output, gated)
        if aliases:
            boundaries.replace((args, kwargs), originals)
        for identity, alias in {id(tensor): tensor for tensor in changed.values()}.items():
            if identity in originals:
                boundaries.adopt_history(originals[identity], gated.get(identity, alias))
        if call.parent is None:
            self._results = {path: gated[id(tensor)] for path, tensor in results.items() if id(tensor) in gated}
        return output

    @contextlib.contextmanager
    def _inside(self, call: Call | None) -> Iterator[None]:
        self._stack.append(call)
        try:
            yield
        finally:
            self._stack.pop()

    def _gates(self, call: Call, role: Role, tensors: Tensors) -> dict[int, torch.Tensor]:
        if not torch.is_grad_enabled():
            return {}
        # Python's collector cannot follow a cycle through autograd's graph, so the graph must not own the walker.
        arrive = functools.partial(Walker._arrive, weakref.proxy(self))
        return {
            id(tensor): boundaries.gate(tensor, functools.partial(arrive, call, role, path))
            for path, tensor in tensors.items()
        }

    def _arrive(self, call: Call, role: Role, path: str, gradient: torch.Tensor) -> torch.Tensor | None:
        if not self._in_backward:  # the model takes a derivative as part of its forward pass
            return gradient
        self._tick()
        return self._gradient(call, role, path, gradient)

    @contextlib.contextmanager
    def _own_parameters(self, call: Call, module: nn.Module) -> Iterator[None]:
        """Lend the call leaves of its own, so that a tied or reused weight's gradient can be assigned to one call."""
        table = module._parameters
        lends = call.own_gradients and isinstance(table, dict) and torch.is_grad_enabled()
        lent: dict[str, tuple[nn.Parameter, nn.Parameter]] = {}
        for name, parameter in table.items() if lends else ():
            if parameter is not None and parameter.requires_grad and join(call.name, name) in self._names:
                leaf = nn.Parameter(parameter.detach())
                vars(leaf).update(vars(parameter))
                accumulated = functools.partial(Walker._accumulated, weakref.proxy(self), call, name, parameter)
                leaf.register_post_accumulate_grad_hook(accumulated)
                lent[name] = (parameter, leaf)
                table[name] = leaf
        try:
            yield
        finally:
            for name, (parameter, leaf) in lent.items():
                if table.get(name) is leaf:
                    table[name] = parameter
                    if storage_key(leaf) != storage_key(parameter) and boundaries.is_ordinary(parameter):
                        parameter.data = leaf.data  # the call has assigned to `.data`

    def _accumulated(self, call: Call, name: str, parameter: nn.Parameter, leaf: torch.Tensor) -> None:
        """A reentrant checkpoint has a backward pass of its own. Further shares count among the other gradients."""
        gradient, leaf.grad = leaf.grad, None
        if gradient is None or not self._in_backward:
            return
        if (call, name) in self._shares:
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        else:
            self._shares.add((call, name))
            self._arrive(call, Role.PARAMETER_GRADIENT, name, gradient)

    def _other_buffers(self, model: nn.Module, written: Collection[str]) -> Tensors:
        """Return the parameters that are `written`, and the buffers of modules that the reference never calls."""
        called = {call.name for call in self.trace.calls.values()}
        weights = {name: on_host(each, copy=True) for name, each in model.named_parameters() if name in written}
        return weights | {
            f"{name}.{key}": on_host(buffer, copy=True)
            for name, module in model.named_modules()
            if name in self._names and name not in called
            for key, buffer in module._buffers.items()
            if boundaries.is_ordinary(buffer)
        }

    def _other_gradients(self, model: nn.Module) -> Tensors:
        parameters = model.named_parameters()
        return {name: on_host(p.grad) for name, p in parameters if p.grad is not None and name in self._names}


def _extras(output: object, dtype: torch.dtype) -> Tensors:
    """Return copies of what a model's result holds besides ordinary tensors in containers."""
    ordinary = {id(tensor) for tensor in boundaries.find(output, "").values()}
    found = {}
    for path, leaf in walker.parts(output, "output").items():
        if isinstance(leaf, torch.Tensor) and id(leaf) not in ordinary and not leaf.is_nested:
            found[path] = on_host(leaf, copy=True)
        elif is_numeric_array(leaf) and not isinstance(leaf, float):
            found[path] = from_array(leaf)
        elif isinstance(leaf, int | float):
            found[path] = torch.tensor(leaf, dtype=dtype if isinstance(leaf, float) else None, device="cpu")
    return found


def _differs(tensor: torch.Tensor, given: Value | None) -> bool:
    """Find a write that torch does not count, as through `.data`. A recording is not read again for it."""
    known = given.source if given else None
    with _disable_current_modes():
        return isinstance(known, torch.Tensor) and known.shape == tensor.shape and differs(tensor, known)


def first_paths(tensors: Tensors) -> dict[str, str]:
    """Map each path to the first one at which the same tensor appears."""
    firsts: dict[int, str] = {}
    return {path: firsts.setdefault(id(tensor), path) for path, tensor in tensors.items()}
