"""One module call, run by itself on the trace's values. Its children do not run: they return what the trace has.

So only that module's own weights are ever copied, even if it is the model itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers import boundaries
from npu_testkit._checks.layers.cases import model_case
from npu_testkit._checks.layers.names import join
from npu_testkit._checks.layers.other_gradients import ELSEWHERE
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.outline import Slot, fill
from npu_testkit._checks.layers.replay import Force, Look, Replay
from npu_testkit._checks.layers.reruns import Reruns
from npu_testkit._checks.layers.trace import Call, Key, Role, Trace, Value
from npu_testkit._checks.layers.walker import NO_CALLER, ModelRun
from npu_testkit._checks.operators.stand_ins import StandIns
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import CPU
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import Setting

_OF_A_CHILD = (Role.INPUT, Role.OUTPUT, Role.UPSTREAM, Role.INPUT_GRADIENT)


class Alone(Reruns):
    """The runs of one call. Its trace has calls of its own, whose names start from that module.

    Args:
        whole: The runs of the whole model.
        outcome: That of its checked run on the device.
        values: Those of the call's values that will be asked for.
    """

    def __init__(self, whole: Reruns, outcome: Outcome, call: Call, values: Collection[Value] = ()) -> None:
        model: Any = whole.case.subject.function
        module = model.get_submodule(call.name)
        relative = {id(inner): name for name, inner in module.named_modules()}
        trace = Trace(dtype=whole.trace.dtype, turned_off=whole.trace.turned_off, event_count=whole.trace.event_count)
        self._calls = {call: dataclasses.replace(call, name="", parent=None, recomputed=False)}
        trace.calls[NO_CALLER, "", 0] = self._calls[call]
        for (caller, name, occurrence), child in whole.trace.calls.items():
            has_returned = caller == call.key and (child, Role.OUTPUT) in outcome.outlines
            if has_returned and (inner := relative.get(id(model.get_submodule(name)))):
                own = dataclasses.replace(child, name=inner, parent=self._calls[call], recomputed=False)
                self._calls[child] = trace.calls[caller, inner, occurrence] = own
        for old, new in self._calls.items():
            for role in Role if old is call else _OF_A_CHILD:
                found = whole.trace.of(old, role).items()
                trace.values[new, role] = {path: dataclasses.replace(value, call=new) for path, value in found}
        trace.draws = {key: drawn for key, drawn in whole.trace.draws.items() if key[0] == call.key}
        gradients = {value.path: value.source for value in values if value.role is Role.PARAMETER_GRADIENT}
        others = (path for path in gradients if path not in trace.of(trace.root, Role.PARAMETER_GRADIENT))
        trace.other_gradients = {path.removesuffix(ELSEWHERE): gradients[path] for path in others}
        self._results = {new: outcome.outlines[old, Role.OUTPUT] for old, new in self._calls.items() if new.parent}

        def argument(slot: Slot) -> torch.Tensor:
            tensor = slot.holding(whole.trace.of(call, Role.INPUT)[slot.path].tensor, slot.dtype, slot.device)
            return tensor.requires_grad_(slot.path in call.differentiable and whole.case.gradients)

        args, kwargs = fill(outcome.outlines[call, Role.INPUT], argument)
        replayed = {each.name for each in self._results}
        strays = {id(model.get_submodule(name)) for caller, name in outcome.strays if caller is call}
        left_out = {name for name in replayed if id(module.get_submodule(name)) not in strays}
        needed = set(map(id, _weights(module, "", left_out)))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        needed |= {id(parameters[name]) for name in whole.trace.other_gradients if name in parameters}
        unused = {id(tensor) for tensor in (*model.parameters(), *model.buffers())} - needed
        names = {"", *replayed, *trace.other_gradients}
        names |= {name for name in module._parameters if join(call.name, name) in whole.names}
        case = _case(whole.case, module, args, kwargs, unused)
        super().__init__(case, trace, names, Progress("", 0, shown=False))
        # The inputs may all be integers, and what the children return may be all that the module computes with.
        self.dtype, self.widenings, self.dtypes = whole.dtype, whole.widenings, self.dtypes | {whole.dtype}

    def key_of(self, value: Value) -> Key | None:
        """Return the key, in this trace, of a value of the whole model's."""
        return (self._calls[value.call], value.role, value.path) if value.call in self._calls else None

    def _run(self, setting: Setting, *, on_device: bool) -> ModelRun:
        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with contextlib.nullcontext() if on_device else StandIns(), setting.context():
                yield

        self._dtypes, self._on_device = setting.dtypes, on_device
        return Run(self.case, dataclasses.replace(setting, context=context), on_device=on_device)

    def _make_replay(self, look: Look, force: Force | None) -> Replay:
        replay = _WithRecordedChildren(self.trace, self.names, self.progress.tick, look, force=force)
        replay.results, replay.dtypes, replay.on_device = self._results, self._dtypes, self._on_device
        return replay


def _weights(module: nn.Module, name: str, replayed: Collection[str]) -> Iterator[torch.Tensor]:
    if name not in replayed:
        yield from (*module.parameters(recurse=False), *module.buffers(recurse=False))
        for key, child in module.named_children():
            yield from _weights(child, join(name, key), replayed)


def _case(whole: Case, module: nn.Module, args: Any, kwargs: Any, unused: Collection[int]) -> Case:
    fields = {name: getattr(whole, name) for name in ("random_state", "seed", "rules", "gradients", "port")}
    case = model_case(module, module, args, kwargs, **fields)
    # Code that reads a child's weight for its dtype or device still runs. Code that needs the values raises.
    empty = {name: each.new_empty(0).detach() for name, each in case.subject.tensors.items() if id(each) in unused}
    return case.with_values(empty)


class _WithRecordedChildren(Replay):
    results: Mapping[Call, Any]
    dtypes: Mapping[torch.dtype, torch.dtype]
    on_device: bool

    def _execute(self, call: Call | None, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if call is None or call.parent is None:
            # A checkpoint around this call would otherwise run it again, unseen.
            with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda tensor: tensor):
                return super()._execute(call, module, args, kwargs)
        inputs = [tensor for tensor in boundaries.find((args, kwargs), "").values() if tensor.requires_grad]

        def output(slot: Slot) -> torch.Tensor:
            values, dtype = self.trace.of(call, Role.OUTPUT)[slot.path].tensor, self.dtypes.get(slot.dtype, slot.dtype)
            tensor = slot.holding(values, dtype, slot.device if self.on_device else CPU)
            return _Joined.apply(tensor, *inputs) if slot.path in call.differentiable else tensor  # type: ignore[no-untyped-call]

        with _disable_current_modes():
            return fill(self.results[call], output)


class _Joined(torch.autograd.Function):
    """Sends zeros to a child's inputs, where the trace's gradients then take their place."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        return output.data

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        with _disable_current_modes():
            return None, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.forms)
