"""Trying derived inputs in a copy of the process first, so that none can crash this one or corrupt its memory."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Case
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, Rule
from npu_testkit._execution.record import Record
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import NotApplicableError, Setting
from npu_testkit._probes import containment
from npu_testkit._probes.allocations import Allocations, OutOfBoundsError
from npu_testkit._probes.containment import Crash, Sandbox, UnavailableError
from npu_testkit._probes.embedding import guarded
from npu_testkit._probes.safety import TOO_COSTLY, Budget
from npu_testkit._verdict.reference import Reference

if TYPE_CHECKING:
    from npu_testkit._probes.variant import Subject, Variant

M = TypeVar("M")

_CPU_SECONDS = 30
_PLAIN_RUNS = 500  # a variant may take this many times as long as the reference did on the plain input


class Step(enum.Enum):
    RAN = enum.auto()
    RAISED = enum.auto()
    TOO_COSTLY = enum.auto()


@dataclass(frozen=True)
class Hazard:
    """Why a variant must not run in this process: a reason to skip it, or a fault of the device."""

    text: str
    is_fault: bool = False


class Stage(Generic[M]):
    """A sandbox whose crashes count only if the plain input, which `work(None)` runs, gets through it."""

    def __init__(self, work: Callable[[M | None], Step | Hazard], plain_seconds: float) -> None:
        self._sandbox = Sandbox(work, _CPU_SECONDS + _PLAIN_RUNS * plain_seconds)
        self.is_available, self._is_proved = not several_ranks(), False

    def call(self, message: M) -> Step | Hazard | Crash | None:
        """Return None if there is no sandbox to be had."""
        with contextlib.suppress(UnavailableError):
            if self.is_available:
                result = self._sandbox.call(message)
                if isinstance(result, Hazard):
                    self.close()  # its memory may be corrupted
                if not isinstance(result, Crash) or self._is_proved:
                    return result
                if not isinstance(self._sandbox.call(None), Crash):
                    self._is_proved = True
                    return result
        self.is_available = False
        return None

    def close(self) -> None:
        self._sandbox.close()


def can_copy_device() -> bool:
    """A card's driver does not survive a fork."""
    return backend().info.kind == "simulated" or backend().device.type == "cpu"


def for_a_copy(case: Case) -> Case:
    """Return the case with the reference's tensors on the host, where a copy of the process can read them."""
    if can_copy_device():
        return case
    tensors = {name: case.values.get(name, tensor) for name, tensor in case.reference.tensors.items()}
    return case.with_values({name: on_host(tensor) for name, tensor in tensors.items() if not tensor.is_cpu})


def _run(case: Case, setting: Setting, *, on_device: bool, backward: bool) -> Record:
    run = Run(case, dataclasses.replace(setting, restarts_random=can_copy_device()), on_device=on_device)
    run.forward()
    if backward and case.gradients and not case.is_test:
        results = run.record.results
        run.backward({path: case.shape_upstream(torch.ones_like(results[path])) for path in run.outputs})
    return run.finish(())


def _dense_inputs(case: Case) -> list[str]:
    inputs = ((name, case.inputs[name]) for name in case.shared if name not in case.subject.resident)
    return [name for name, tensor in inputs if is_dense(tensor) and not tensor.is_quantized]


def run_reference(
    plain: Reference, case: Case, *rules: Rule, wide: bool = False, fence: bool = True, backward: bool = True
) -> Step:
    """Run the reference once. Behind fences, an operator that trusts wrong shapes crashes, and is found out."""
    rules += (containment.fence_operands,) * fence
    setting = Setting(
        dtypes=plain.wide if wide or not plain.has_native else {},
        placements=dict.fromkeys(_dense_inputs(case) if fence else (), containment.fenced),
        context=(lambda: Interceptor(*rules)) if rules else contextlib.nullcontext,
    )
    try:
        _run(case, setting, on_device=False, backward=backward)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        is_costly = isinstance(error, MemoryError) or any(
            words in str(error) for words in (TOO_COSTLY, "allocate memory")
        )
        return Step.TOO_COSTLY if is_costly else Step.RAISED
    return Step.RAN


def _run_device(case: Case, setting: Setting, *, adds_bands: bool) -> Step | Hazard:
    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with setting.context(), Allocations(None) if adds_bands else contextlib.nullcontext():
            yield

    names = [name for name in _dense_inputs(case) if adds_bands and case.inputs[name].is_contiguous()]
    bands = dict.fromkeys(names, guarded(finite=False, before=0))
    watched = dataclasses.replace(setting, placements={**bands, **setting.placements}, context=context)
    try:
        with backend().collect_findings():
            record = _run(case, watched, on_device=True, backward=True)
    except OutOfBoundsError as error:
        return Hazard(str(error), is_fault=True)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException:
        return Step.RAISED
    if corrupted := [name for name, intact in record.placed.items() if not intact and name not in setting.placements]:
        return Hazard(f"the device wrote outside the view of {corrupted[0]}, past its end", is_fault=True)
    return Step.RAN


class Rehearsal(Generic[M]):
    """Rehearses the variants that `make` gives for a message, which the copy of the process makes for itself."""

    def __init__(self, subject: Subject, make: Callable[[M], Variant]) -> None:
        self._plain, self._make, self._plain_case = subject.reference, make, for_a_copy(subject.case)
        self._usual = subject.known_cases[-1].inputs
        self._stage = Stage[tuple[M, bool]](self._work, subject.seconds)

    def _work(self, message: tuple[M, bool] | None) -> Step | Hazard:
        if message is None:
            step = run_reference(self._plain, self._plain_case, fence=False)
            return _run_device(self._plain_case, Setting(), adds_bands=True) if can_copy_device() else step
        try:
            variant = self._make(message[0])
        except NotApplicableError:
            return Step.RAISED
        plain, case = self._plain, variant.case
        # With the plain input's shapes and indices, nothing new can be out of range.
        is_resized = any(
            name not in self._usual
            or (
                tensor is not self._usual[name]
                and (tensor.shape != self._usual[name].shape or not tensor.is_floating_point())
            )
            for name, tensor in case.inputs.items()
        )
        if message[1]:
            return _run_device(case, variant.setting, adds_bands=is_resized and variant.poison is None)
        case = case.with_values({**self._plain_case.values, **case.values})
        if variant.grows:
            return run_reference(plain, case, *variant.rules, Budget())
        # Another dtype may have another kernel. The run that settles the gradients is the wide one.
        has_both = plain.has_native and bool(plain.wide)
        step = run_reference(plain, case, *variant.rules, fence=is_resized, backward=not has_both)
        if step is Step.RAN and has_both:
            run_reference(plain, case, wide=True, fence=False)
        return step

    def hazard(self, message: M, *, new_input: bool = True) -> Hazard | None:
        step = self._stage.call((message, False)) if new_input else Step.RAN
        if isinstance(step, Crash):
            return Hazard(f"the reference crashes on it ({step.cause})")
        if step is Step.TOO_COSTLY:
            return Hazard(TOO_COSTLY)
        if step is not Step.RAN or not can_copy_device():
            return None
        first = self._stage.call((message, True))
        if not isinstance(first, Crash):
            return first if isinstance(first, Hazard) else None
        # An earlier variant may have corrupted that copy's memory. The next copy is fresh.
        if isinstance(again := self._stage.call((message, True)), Crash):
            return Hazard(f"the device side crashed the process: {again.cause}", is_fault=True)
        return again if isinstance(again, Hazard) else Hazard(f"it crashed a copy of the process once ({first.cause})")

    def close(self) -> None:
        self._stage.close()
