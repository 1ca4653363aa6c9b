"""A run that is held against the trace.

When it is forced, each value that crosses a boundary is looked at and then replaced by the reference's. So every
piece of code, a container's own included, runs on the reference's inputs, and one run checks them all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from npu_testkit._base import user_code
from npu_testkit._checks.layers import boundaries, other_gradients
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.outline import Outliner
from npu_testkit._checks.layers.trace import Call, Phase, Role, Source, Store, Trace, Value, load
from npu_testkit._checks.layers.walker import UNMATCHED, ModelRun, Tensors, Walker, first_paths
from npu_testkit._execution.bits import on_host, overwrite, same_bits
from npu_testkit._execution.running import let_through
from npu_testkit._storage.shards import StorageError
from npu_testkit._verdict.contract import raised

T = TypeVar("T")

Look = Callable[[Value, torch.Tensor], None]
"""Is shown the reference's value and this run's, on the CPU. The latter may change afterwards."""

Force = Callable[[Value, torch.Tensor], torch.Tensor]
"""Is shown the reference's value and this run's tensor. Returns the values to go on with."""


class Replay(Walker):
    """Follows a trace.

    Args:
        force: Gives the values to go on with; None keeps this run's own.
        store: Keeps this run's own values from the forward pass to the backward pass.
    """

    def __init__(
        self,
        trace: Trace,
        names: Collection[str],
        tick: Callable[[], None],
        look: Look,
        *,
        force: Force | None,
        store: Store | None = None,
    ) -> None:
        super().__init__(trace, names, tick)
        self._look, self._force, self._store = look, force, store
        self._outliner: Outliner | None = None
        self._outcome = Outcome(turned_off=self.draws.turned_off)
        self._paths: dict[Call, dict[str, str]] = {}
        self._awaited: dict[Value, None] = {}
        self._order = 0.0
        self._raised_in: dict[int, Call] = {}
        self._returned_on_cpu: dict[int, Call] = {}
        self._own: dict[tuple[Call, Role], list[tuple[torch.Tensor, Source]]] = {}
        self._crossing: tuple[Call, Role] | None = None

    def run(self, run: ModelRun, dtype: torch.dtype, *, backward: bool = True, read_back: bool = False) -> Outcome:
        """With `read_back`, the outcome gets its `record` and its `outlines`."""
        self._outliner = Outliner() if read_back else None
        try:
            with self._stopping_in(run.function):
                extras = self._forward(run, dtype)
                self._compare_extras(extras | _as_buffers(self._other_buffers(run.function, self.trace.other_buffers)))
                self._outcome.record = run.finish() if read_back else None
                if backward:
                    self._backward(run)
        except StorageError:
            raise
        except Exception as error:
            let_through(error)
            self._charge(error)
        else:
            if backward:
                self._report_missing()
                if not self._first_awaited(nonzero=True):
                    found = self._other_gradients(run.function)
                    for value, gradient in other_gradients.pairs(self.trace, self._outcome, run.function, found):
                        self._see(value, gradient)
        self._own.clear()
        if self._outliner:
            self._outliner.drop_state()
        return self._outcome

    def _shares_draws(self) -> bool:
        return bool(self.trace.draws or self.trace.turned_off)

    def _given(self, call: Call, path: str) -> Value | None:
        own = self._paths[call].get(path, "")
        if own in self.trace.of(call, Role.CHANGED) or (self._outliner and self._force):
            return super()._given(call, own)
        return None

    @contextlib.contextmanager
    def _inside(self, call: Call | None) -> Iterator[None]:
        with super()._inside(call):
            try:
                yield
            except Exception as error:
                if call is not None:
                    self._raised_in.setdefault(id(error), call)  # the innermost call; the model may yet catch it
                raise
            self._raised_in.clear()

    def _begin(self, key: tuple[int, str, int], module: nn.Module, inputs: Tensors) -> Call | None:
        call = self.trace.calls.get(key)
        if call is not None:
            recorded = self.trace.of(call, Role.INPUT)
            paths = _align(inputs, recorded)
            # Inputs of another shape or kind mean that the caller uses the module in another way.
            if call.parent is None or all(_alike(inputs[own], recorded[path].source) for own, path in paths.items()):
                self._paths[call] = paths
                self._outcome.matched[call] = None
                self._awaited |= dict.fromkeys(self.trace.of(call, Role.PARAMETER_GRADIENT).values())
                return call
        if key[0] != UNMATCHED and self._stack and (caller := self._stack[-1]):
            self._outcome.strays.append((caller, key[1]))
        return None

    def _cross(self, call: Call, role: Role, tensors: Tensors, whole: Any) -> Tensors:
        recorded = self.trace.of(call, role)
        paths = self._paths[call] if role is Role.INPUT else _align(tensors, recorded)
        aligned = {path: tensors[own] for own, path in paths.items()}
        for path in recorded.keys() - aligned.keys() if role is Role.OUTPUT else ():
            if call.parent is None or not aligned:
                self._outcome.add(call, "forward", recorded[path].order, path, "it is missing")
            else:
                self._outcome.missing[f"{path} of {call.name}"] = None
        if self._outliner:
            self._outcome.outlines[call, role] = self._outliner.outline(whole, aligned)
        self._open_crossing(call, role)
        for path, tensor in aligned.items():
            self._meet(recorded[path], tensor)
            if role is Role.OUTPUT and tensor.is_cpu:
                first = self._returned_on_cpu.setdefault(tensor.data_ptr(), call)
                self._outcome.on_cpu |= {path: first} if call.parent is None else {}
        if not torch.is_grad_enabled():
            return {}
        # A tensor that is passed twice has one gradient. Where only one side repeats it, the shares do not correspond.
        firsts = first_paths(aligned)
        groups = [(first, call.repeats[path]) for path, first in firsts.items()]
        unlike = {path for own, recorded_first in groups if own != recorded_first for path in (own, recorded_first)}
        wanted = {
            path: tensor
            for path, tensor in aligned.items()
            if path in call.differentiable and path not in unlike and _alike(tensor, recorded[path].source)
        }
        gradients = self.trace.of(call, Role.INPUT_GRADIENT if role is Role.INPUT else Role.UPSTREAM)
        self._awaited |= dict.fromkeys(gradients[path] for path in wanted if path in gradients)
        if call.parent is None and role is Role.OUTPUT and unlike:
            wanted |= {path: aligned[path].clone() for path in unlike & call.differentiable}
        return wanted

    def _after(self, call: Call, changed: Tensors, buffers: Tensors) -> None:
        after, before = self.trace.of(call, Role.CHANGED), self.trace.of(call, Role.INPUT)
        for own, tensor in changed.items():
            if (path := self._paths[call].get(own)) in after:
                self._meet(after[path], tensor)
            elif path is not None:  # not put back: the tensor may be the call's output too
                with _disable_current_modes():
                    self._see(Value(call, Role.CHANGED, path, before[path].source, self._order), tensor)
        for name, value in self.trace.of(call, Role.BUFFER).items():
            if name in buffers and _alike(buffers[name], value.source):
                self._meet(value, buffers[name])

    def _open_crossing(self, call: Call, role: Role) -> None:
        """A checkpoint's second forward pass fills the graph of its first, and so belongs to that one's crossing."""
        earlier = (key for key in reversed(self._own) if (key[0].name, key[1]) == (call.name, role))
        self._crossing = next(earlier, (call, role)) if call.recomputed else (call, role)
        if torch.is_grad_enabled():
            self._own.setdefault(self._crossing, [])

    def _restore_own_values(self, crossing: tuple[Call, Role]) -> None:
        """Undo the forcing, back to this crossing. An operator's backward must see the output that it saved itself."""
        while crossing in self._own:
            for tensor, own in reversed(self._own.popitem()[1]):
                overwrite(tensor, load(own))

    def _meet(self, value: Value, tensor: torch.Tensor) -> None:
        with _disable_current_modes():  # the judge's modes are for the model's operators
            expected, own = value.tensor, self._see(value, tensor)
            if self._force and own.shape == expected.shape and (forced := self._force(value, tensor)) is not own:
                if self._crossing in self._own and value.role is not Role.BUFFER:
                    kept = self._store(own) if self._store else boundaries.keep(own) if tensor.is_cpu else own
                    self._own[self._crossing].append((tensor.data, kept))
                overwrite(tensor, forced)

    def _see(self, value: Value, tensor: torch.Tensor) -> torch.Tensor:
        """Show a tensor's values, and return them. If they have the reference's bits, they are its very tensor."""
        self._order = value.order
        values, expected = on_host(tensor), value.tensor
        with torch._C.DisableTorchFunction():  # the mode that shares draws would slow each of the judge's calls
            values = expected if same_bits(values, expected) else values
            self._look(value, values)
        self._outcome.altered |= values is not expected
        return values

    def _gradient(self, call: Call, role: Role, path: str, gradient: torch.Tensor) -> torch.Tensor | None:
        with _disable_current_modes():
            if role is not Role.PARAMETER_GRADIENT:
                self._restore_own_values((call, Role.INPUT if role is Role.INPUT_GRADIENT else Role.OUTPUT))
            if (value := self.trace.of(call, role).get(path)) is None:  # the reference has none, which is to say zeros
                zeros = torch.zeros(gradient.shape, dtype=gradient.dtype, device="cpu")
                self._see(Value(call, role, path, zeros, self._order + 0.5), gradient)
                return None if self._force else gradient
            self._awaited.pop(value, None)
            _held, own = value.tensor, self._see(value, gradient)  # so that a stored tensor is read once
            if not self._force or role is Role.PARAMETER_GRADIENT or (values := self._force(value, gradient)) is own:
                return gradient
            forced = torch.empty_like(gradient.to_dense())  # other nodes may hold the gradient itself
            overwrite(forced, values)
            return forced

    def _upstream(self, path: str, output: torch.Tensor) -> torch.Tensor | None:
        value = self.trace.of(self.trace.root, Role.UPSTREAM).get(path)
        return None if value is None else value.tensor.to(output.dtype).to(output.device, copy=True)

    def _compare_extras(self, found: Tensors) -> None:
        root = self.trace.root
        order = max((value.order for value in self.trace.of(root, Role.OUTPUT).values()), default=self._order)
        for path, expected in (self.trace.extras | _as_buffers(self.trace.other_buffers)).items():
            if path in found:
                self._see(Value(root, Role.OUTPUT, path, expected, order), found[path])
            else:
                self._outcome.missing[path] = None

    def _first_awaited(self, *, nonzero: bool) -> Value | None:
        waiting = sorted(self._awaited, key=lambda value: value.order)
        return next((value for value in waiting if not nonzero or value.tensor.count_nonzero()), None)

    def _report_missing(self) -> None:
        """Only the first gradient that never came is a fault: those behind it had nothing to start from."""
        if value := self._first_awaited(nonzero=True):
            text = "the reference has this gradient and the device has none; the gradients behind it were not compared"
            self._outcome.add(value.producer, "backward", value.order, value.describe(), text)
            self._outcome.altered = True

    def _charge(self, error: Exception) -> None:
        call = self._raised_in.get(id(error))
        if self._in_backward and (value := self._first_awaited(nonzero=False)):
            call = value.producer
        phase: Phase = "backward" if self._in_backward else "forward"
        where = f" at {place}" if (place := user_code.place_of(error)) else ""
        self._outcome.add(call or self.trace.root, phase, self.trace.event_count + 1, "the call", raised(error, where))
        self._outcome.error = error


def _as_buffers(named: Mapping[str, T]) -> dict[str, T]:
    return {f"buffer {name}": each for name, each in named.items()}


def _align(tensors: Tensors, recorded: dict[str, Value]) -> dict[str, str]:
    """Map this run's paths to the trace's. Another implementation may use a keyword or a tuple where this does not."""
    own = [path for path in tensors if path not in recorded]
    others = [path for path in recorded if path not in tensors]
    paths = {path: path for path in tensors if path in recorded}
    rest = dict(zip(own, others, strict=False))
    if len(own) == len(others) and all(_alike(tensors[path], recorded[other].source) for path, other in rest.items()):
        paths |= rest
    return paths


def _alike(tensor: torch.Tensor, recorded: Source) -> bool:
    def kind(dtype: torch.dtype) -> tuple[bool, bool, bool]:
        return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool

    return tensor.shape == recorded.shape and kind(tensor.dtype) == kind(recorded.dtype)
