"""The runs behind one call of `compare_layers`. Their number does not depend on the model's depth."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from npu_testkit._compare.result import Weakness
from npu_testkit._compare.standard import Standard
from npu_testkit._device.backend import OperandBits
from npu_testkit._device.selection import backend
from npu_testkit._execution.copying import CPU, WIDER
from npu_testkit._execution.randomness import RandomState
from npu_testkit._execution.running import running_as
from npu_testkit._execution.tensor_hooks import unrun_hooks
from npu_testkit._layers.follower import Follower, Look, Outcome
from npu_testkit._layers.judge import Judge, Measurement
from npu_testkit._layers.progress import Progress
from npu_testkit._layers.recorder import Recorder
from npu_testkit._layers.sides import Dtypes, Side
from npu_testkit._layers.trace import Role, Trace
from npu_testkit._verdict.operands import device_precision

_NAMES_IN_A_NOTE = 4
_NO_KERNEL = re.compile(r"not implemented for|[Uu]nsupported dtype")


@dataclass(frozen=True)
class Results:
    trace: Trace
    outcome: Outcome
    measurements: list[Measurement]
    notes: list[str]
    weaknesses: list[Weakness]


class Runs:
    def __init__(
        self, subject: Side, reference: Side, standard: Standard | None, random_state: RandomState, *, gradients: bool
    ) -> None:
        self._subject, self._reference, self._standard = subject, reference, standard
        self._random_state, self._gradients = random_state, gradients
        self._device = backend().device
        self._dtype = subject.float_dtype()
        self._autocast = torch.get_autocast_dtype(self._device.type) if _is_autocasting(self._device) else None
        self._notes: list[str] = []
        self._weaknesses: list[Weakness] = []
        self._names = self._common_names()
        self._progress = Progress(4 * len(list(subject.model.modules())))
        self._to_native: Dtypes = {reference.float_dtype(): self._dtype}
        # Without a gradient for the input, part of the first layer's backward would never run.
        tensors = subject.argument_tensors()
        tracks = gradients and not any(tensor.requires_grad for tensor in tensors)
        self._tracked = next((tensor for tensor in tensors if tensor.is_floating_point()), None) if tracks else None
        self._share_draws = False

    def perform(self) -> Results:
        with contextlib.closing(self._progress), torch.inference_mode(False), torch.set_grad_enabled(self._gradients):
            trace = self._record()
            same_model = self._subject.model is self._reference.model
            same_dtypes = same_model and self._autocast is None and self._dtype in self._to_native.values()
            judge = Judge(self._standard, same_dtypes=same_dtypes, same_effects=same_model)
            outcome = self._check_device(trace, judge)
            self._hear_suspects(trace, judge)
            if outcome.altered:
                self._follow("drift", trace, self._subject, self._device, {}, judge.look_at_drift, force=False)
            else:  # nothing was replaced, so the run on its own values would be the same run
                for measurement in judge.measurements.values():
                    measurement.drift = 0.0
        return Results(
            trace, outcome, list(judge.measurements.values()), [*self._notes, *outcome.notes], self._weaknesses
        )

    def _common_names(self) -> set[str]:
        """Return the names of the modules and parameters that both sides have."""
        models = (self._subject.model, self._reference.model)
        modules = {name for name, _ in models[0].named_modules()} & {name for name, _ in models[1].named_modules()}
        own, others = (dict(model.named_parameters(remove_duplicate=False)) for model in models)
        common = {name for name in own.keys() & others.keys() if _correspond(own[name], others[name])}
        if unpaired := [name for name in own if name not in common and own[name].requires_grad and self._gradients]:
            text = f"the reference has no parameter like {_some(unpaired)}, so those gradients were not compared"
            self._weaknesses.append(Weakness("unpaired_parameters", text))
        if models[0] is not models[1]:
            pairs = ((name, own[name].detach().cpu(), others[name].detach().cpu()) for name in own if name in common)
            if unequal := [name for name, ours, theirs in pairs if not torch.equal(ours, theirs.to(ours.dtype))]:
                self._notes.append(f"These parameters have other values in the reference: {_some(unequal)}")
        return modules | common

    def _record(self) -> Trace:
        """Run the reference: at the device's dtype if the CPU can, and with a gradient for the input if it can."""
        recorder = Recorder(self._names, self._progress.tick)
        side = self._start("reference", self._reference, CPU, self._to_native)
        try:
            with self._cpu_autocast(), running_as(on_device=False):
                trace = recorder.run(side, self._dtype)
        except Exception as error:
            is_narrow = self._dtype.itemsize == 2 and self._dtype in self._to_native.values()
            if is_narrow and _NO_KERNEL.search(str(error)):
                self._to_native = dict.fromkeys({*self._to_native, self._dtype}, torch.float32)
            elif self._tracked is not None:
                self._tracked = None
            else:
                raise
        else:
            self._review(trace, recorder.draws.turned_off)
            return trace
        del recorder, side
        return self._record()

    def _review(self, trace: Trace, turned_off: set[str]) -> None:
        results = [*(value.tensor for value in trace.of(trace.root, Role.OUTPUT).values()), *trace.extras.values()]
        if not results:
            raise ValueError("compare_layers has nothing to compare: the model returned no tensor and no number")
        self._share_draws = bool(trace.draws or turned_off)
        if trace.draws:
            self._notes.append("Both sides used the reference's dropout masks and random numbers, not the device's")
        if turned_off:
            self._notes.append(f"Randomness inside {_some(sorted(turned_off))} was turned off on both sides")
        if self._dtype not in self._to_native.values():
            self._notes.append(f"The CPU cannot run this model in {self._dtype}, so the reference ran in float32")
        arguments = self._subject.argument_tensors()
        named = {f"tensor argument {index}": tensor for index, tensor in enumerate(arguments)}
        if self._gradients and (text := unrun_hooks(named | dict(self._subject.model.named_parameters()))):
            self._weaknesses.append(Weakness("nothing_compared", text))
        if self._gradients and not trace.of(trace.root, Role.UPSTREAM):
            self._notes.append("No output requires a gradient, so only the forward pass was compared")

    def _check_device(self, trace: Trace, judge: Judge) -> Outcome:
        with backend().cpu_fallbacks() as fallbacks:
            outcome = self._follow("device", trace, self._subject, self._device, {}, judge.look_at_device)
        if fallbacks:
            text = f"the device handed {_some(sorted(set(fallbacks)))} to the CPU, which was thus compared with itself"
            self._weaknesses.append(Weakness("cpu_fallback", text))
        if self._device.type != "cpu" and self._random_state.device_drew():
            self._notes.append(
                "The device drew random numbers that the reference could not share, so the module that drew them "
                "differs for that reason alone; try model.eval()"
            )
        return outcome

    def _hear_suspects(self, trace: Trace, judge: Judge) -> None:
        """Run the CPU again for what missed the standard: as the device rounds, and then in higher precision."""
        rounds_operands = backend().operand_bits() != OperandBits() and self._dtype == torch.float32
        if judge.suspects and judge.uses_baseline and rounds_operands and self._autocast is None:
            with device_precision():
                self._follow("baseline", trace, self._reference, CPU, self._to_native, judge.look_at_baseline)
        if judge.suspects and self._dtype in WIDER and self._dtype in self._to_native.values():
            wide = WIDER[self._dtype]
            dtypes = dict.fromkeys({*self._to_native, self._dtype}, wide)
            if wide == torch.float64:
                dtypes[torch.complex64] = torch.complex128
            with torch.autocast("cpu", enabled=False), _default_dtype(wide):
                self._follow("higher precision", trace, self._reference, CPU, dtypes, judge.look_at_wide)
        judge.finish()

    def _follow(
        self, label: str, trace: Trace, side: Side, device: torch.device, dtypes: Dtypes, look: Look, force: bool = True
    ) -> Outcome:
        follower = Follower(trace, self._names, self._progress.tick, look, force=force, share_draws=self._share_draws)
        with running_as(on_device=side is self._subject and device is self._device):
            return follower.run(self._start(label, side, device, dtypes), self._dtype)

    def _start(self, label: str, side: Side, device: torch.device, dtypes: Dtypes) -> Side:
        self._progress.start(label)
        self._random_state.restore()
        return side.copy(device, dtypes, tracking=self._tracked)

    def _cpu_autocast(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._autocast is None else torch.autocast("cpu", self._autocast)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_IN_A_NOTE} more" if len(names) > _NAMES_IN_A_NOTE else ""
    return ", ".join(names[:_NAMES_IN_A_NOTE]) + more


def _is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _correspond(own: nn.Parameter, other: nn.Parameter) -> bool:
    return own.shape == other.shape and own.requires_grad == other.requires_grad


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
