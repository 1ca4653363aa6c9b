"""Runs of a model that follow a trace. The judge's further runs are among them, each forced to the trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers import cases
from npu_testkit._checks.layers.boundaries import keep
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.replay import Force, Look, Replay
from npu_testkit._checks.layers.trace import Key, Store, Trace, Value
from npu_testkit._checks.layers.walker import ModelRun
from npu_testkit._execution.case import Case
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.precision import Dtypes, widenings
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.setting import Setting


class Reruns:
    """Implements the judge's `Subject`.

    Attributes:
        names: The modules and parameters that both sides have.
        dtype: That of most of the model's weights.
        widenings: The conversions to try for the truth, of which `wide` is the one that gave it.
    """

    draws = False  # all runs share them

    def __init__(
        self, case: Case, trace: Trace, names: Collection[str], progress: Progress, store: Store | None = None
    ) -> None:
        self.case, self.trace, self.names, self.progress = case, trace, names, progress
        self.dtype = cases.dtype_of(case.subject)
        self.dtypes, self.same_code = {tensor.dtype for tensor in case.inputs.values()}, case.is_same_code
        self.widenings = widenings(case.inputs.values())
        self.wide: Dtypes = {}
        self._store, self._others = store, set[str]()

    def on_cpu(self, setting: Setting, wanted: Collection[Key]) -> dict[Key, torch.Tensor] | None:
        return self._rerun(setting, wanted, on_device=False)

    def on_device(self, setting: Setting, wanted: Collection[Key]) -> dict[Key, torch.Tensor] | None:
        return None if several_ranks() else self._rerun(setting, wanted, on_device=True)

    def follow(
        self, label: str, setting: Setting, look: Look, *, on_device: bool, forced: bool = True, **options: bool
    ) -> Outcome:
        self.progress.start(label)
        run = self._run(setting, on_device=on_device)
        replay = self._make_replay(look, self._forcing(setting) if forced else None)
        return replay.run(run, self.dtype, **options)

    def _run(self, setting: Setting, *, on_device: bool) -> ModelRun:
        return Run(self.case, setting, on_device=on_device)

    def _make_replay(self, look: Look, force: Force | None) -> Replay:
        return Replay(self.trace, self.names, self.progress.tick, look, force=force, store=self._store)

    def _rerun(self, setting: Setting, wanted: Collection[Key], *, on_device: bool) -> dict[Key, torch.Tensor] | None:
        found: dict[Key, torch.Tensor] = {}

        def look(value: Value, values: torch.Tensor) -> None:
            if value.key in wanted:
                found[value.key] = keep(values)

        backward = any(role.phase == "backward" for _, role, _ in wanted)
        values = {key: self.trace.of(*key[:2]).get(key[2]) for key in wanted}
        own = {each.producer.name for each in values.values() if each}
        whole = tuple(key[0].name for key, each in values.items() if not each)  # it uses weights of inner modules
        # Moving the weights and inputs of the other calls, and their gradients, would cost the most.
        self._others = {call.name for call in self.trace.calls.values() if not call.name.startswith(whole)} - own
        setting = dataclasses.replace(setting, spared=self._other_weights())
        with optional_run(on_device=on_device):
            if error := self.follow("rounding", setting, look, on_device=on_device, backward=backward).error:
                raise error
            return found
        return None

    def _other_weights(self) -> frozenset[int]:
        models: Any = self.case.subject.function, self.case.reference.function
        modules = [(name in self._others, module) for model in models for name, module in model.named_modules()]
        weights = [(is_other, id(each)) for is_other, module in modules for each in module.parameters(recurse=False)]
        return frozenset(key for _, key in weights) - {key for is_other, key in weights if not is_other}

    def _forcing(self, setting: Setting) -> Force:
        def force(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            values = value.tensor
            if values.dtype == self.trace.dtype:  # as the device is given them, if the reference ran in another dtype
                values = values.to(self.dtype)
            user = value.call if value.producer is not value.call else value.call.parent or value.call
            if setting.perturb and user.name not in self._others and values.is_floating_point() and values.numel():
                return setting.perturb(values.to(tensor.dtype), values.dtype, tensor.requires_grad)
            return values

        return force
