"""The runs behind `compare_layers` when the reference is a recording: one that is judged, and one for the drift."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers.cases import model_case, with_input_gradient
from npu_testkit._checks.layers.engine import report_on, running
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.replay import Force, Look, Replay
from npu_testkit._checks.layers.report import LayerReport
from npu_testkit._checks.layers.runs import Check
from npu_testkit._checks.layers.trace import Value
from npu_testkit._checks.layers.walker import ModelRun
from npu_testkit._checks.options import Arguments, Options
from npu_testkit._checks.recordings import fingerprint, reading
from npu_testkit._checks.recordings.differences import differences
from npu_testkit._checks.recordings.reading import Recording
from npu_testkit._checks.recordings.sharing import SharingRun
from npu_testkit._checks.recordings.verdicts import Verdicts
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Case, with_patches
from npu_testkit._execution.copying import storage_key
from npu_testkit._execution.randomness import restore_host_streams
from npu_testkit._execution.record import Record
from npu_testkit._execution.running import running_as
from npu_testkit._execution.setting import Setting
from npu_testkit._storage.shards import Scratch
from npu_testkit._verdict import contract


def against_recording(
    model: nn.Module, arguments: Arguments, path: Path, counterparts: Mapping[str, str], options: Options
) -> LayerReport:
    with reading.opened(path, model, counterparts, gradients=options.gradients) as recording:
        lacks_gradients = options.gradients and not recording.gradients
        options = dataclasses.replace(options, gradients=recording.gradients)
        with running(model, options) as (fields, progress), contextlib.closing(Scratch()) as scratch:
            arguments = arguments if any(arguments) or not recording.start["inputs"] else recording.arguments()
            found = differences(fingerprint.take(model, *arguments, backend()), recording.start, counterparts)
            if recording.gradients and recording.input_gradient:
                arguments = with_input_gradient(arguments) or arguments
            case = model_case(model, model, *arguments, **fields)
            report = report_on(RecordedCheck(case, recording, progress, scratch), options)
    notes = ("The recording has no gradients, so only the forward pass was compared",) * lacks_gradients
    return dataclasses.replace(report, differences=found, notes=(*report.notes, *notes))


class RecordedCheck(Check):
    """What must outlive a moment goes to `scratch`, so that the memory is that of a training step."""

    def __init__(self, case: Case, recording: Recording, progress: Progress, scratch: Scratch) -> None:
        super().__init__(case, recording.trace, recording.names, progress)
        self._recording, self._scratch = recording, scratch
        self._expected, self._undo = recording.expected, contextlib.ExitStack()

    def follow(self, *args: Any, **options: Any) -> Outcome:
        with self._undo:
            return super().follow(*args, **options)

    def _effect_problems(self, got: Record) -> Iterator[contract.Problem]:
        for name in got.after if self.trace.aliases is not None else ():  # older recordings do not tell
            if name.removeprefix("parameter ") not in self.trace.other_buffers:
                yield name, "the device changed (mutated) it in place, and the recorded run did not"
        for path, is_shared in (self.trace.aliases or {}).items():
            if path in got.tensors and bool(got.tensors[path].aliases) != is_shared:
                side = "recorded one" if is_shared else "device's"
                yield path, f"aliasing differs: only the {side} shares memory with an input"

    def _new_measurements(self) -> Verdicts:
        return Verdicts(self, self._recording, self._scratch.add)

    def _notes(self) -> list[str]:
        return [*self._recording.notes(), *super()._notes()]

    def _run(self, setting: Setting, *, on_device: bool) -> ModelRun:
        assert on_device

        def start() -> None:
            self.case.random_state.restore()
            restore_host_streams(self._recording.random_streams)

        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with running_as(on_device=True), self.case.port():
                yield
            backend().synchronize()

        with self.case.port():  # it may patch the very objects that are copied
            call = dataclasses.replace(self.case.subject, captured=with_patches(self.case.subject))
            run = SharingRun(call, backend().device, start, context, self._undo)
        if any(each.device != backend().device for each in cast(nn.Module, self.case.subject.function).parameters()):
            backend().place_module(cast(nn.Module, run.function))
        return run

    def _forcing(self, setting: Setting) -> Force:
        force = super()._forcing(setting)
        shared = {storage_key(each) for each in self.case.subject.tensors.values() if isinstance(each, nn.Parameter)}

        def sparing(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            """A module may pass on a view of its parameter, which is the caller's own and must keep its values."""
            return on_host(tensor, copy=True) if storage_key(tensor) in shared else force(value, tensor)

        return sparing

    def _make_replay(self, run: ModelRun, look: Look, force: Force | None) -> Replay:
        return Replay(self.trace, self.names, self.progress.tick, look, force=force, store=self._scratch.add)
