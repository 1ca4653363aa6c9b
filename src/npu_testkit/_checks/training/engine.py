"""Three runs side by side: the reference, the device from the reference's state at each step, and the device alone."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from npu_testkit._checks.layers import engine as layers
from npu_testkit._checks.layers.draws import SharedDraws
from npu_testkit._checks.options import Options
from npu_testkit._checks.training.report import Step, TrainingReport
from npu_testkit._checks.training.trainer import UPDATE, MakeOptimizer, Start, Trainer, state_values
from npu_testkit._compare.message import some
from npu_testkit._compare.result import Comparison, LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.precision import Dtypes, widenings
from npu_testkit._execution.randomness import RandomState
from npu_testkit._execution.record import Values
from npu_testkit._execution.running import catching, optional_run
from npu_testkit._execution.setting import Setting
from npu_testkit._verdict import contract
from npu_testkit._verdict.distance import relative_error
from npu_testkit._verdict.evidence import Value
from npu_testkit._verdict.judge import judge
from npu_testkit._verdict.truth import find_truth


class Training:
    """`optimizers` are the device's and the reference's. It is the judge's `Subject` for the open step."""

    draws = False

    def __init__(
        self,
        case: Case,
        optimizers: tuple[Optimizer | MakeOptimizer, Optimizer | MakeOptimizer],
        names: Mapping[int, str],
        options: Options,
        *,
        checks_layers: bool,
    ) -> None:
        self._case, self._optimizer, self._names = case, optimizers[1], names
        self._options, self._checks_layers = options, checks_layers
        self._reference = Trainer(case, optimizers[1], names, Setting(), on_device=False)
        self._forced, self._free = (Trainer(case, optimizers[0], names, Setting(), on_device=True) for _ in range(2))
        self.dtypes = {parameter.dtype for parameter in self._reference.parameters.values()}
        self.wide: Dtypes = {}
        self.same_code = optimizers[0] is optimizers[1]
        self.is_stopped = False
        self._start: Start | None = None
        self._report = TrainingReport(_device=backend().info)
        self._free_has_failed = self._has_moved = False

    @property
    def _name(self) -> str:
        return f"step {len(self._report.steps) + 1}"

    def step(self, batch: Any) -> None:
        self._forced.take_weights(self._reference)
        wrong = self._check_layers(batch) if self._checks_layers and self._report.passed else None
        loss, own_loss, raised = self._losses(batch)
        self._forced.take_weights(self._reference)  # a forward pass may change them, as max_norm does
        self._start = start = self._reference.start()
        self._reference.step()
        cpu = self._reference.values()
        before = {UPDATE.format(name): weight for name, weight in start.weights.items()}
        actual, leaves = self._device_step(start)
        paired = {label: each for label, each in actual.items() if label in cpu and each.shape == cpu[label].shape}
        leaves += self._judge(paired, cpu, before | state_values(start.state)) + raised
        if actual and (unpaired := sorted((actual.keys() | cpu.keys()) - paired.keys())):
            text = f"the two optimizers keep different state, so {some(unpaired)} were not compared"
            self._report._weaken("unpaired_state", text)
        if not math.isfinite(loss):
            self._report._weaken("reference_nan", f"the reference's own loss is {loss} at {self._name}")
        self._report._add(self._name, comparison := Comparison(tuple(leaves)))
        if failures := comparison.failures:
            wrong = wrong or failures[0].path
            if self._report.passed:
                self._report._failure = Comparison(failures, "compare_training")
                self._report._detail = str(Comparison(failures, _notice=None))
        updates = [
            relative_error(paired[label].double() - old.double(), cpu[label].double() - old.double())
            for label, old in before.items()
            if label in paired and not old.is_complex()
        ]
        states = [relative_error(each, cpu[label]) for label, each in paired.items() if label not in before]
        self._has_moved |= any(label in cpu and not torch.equal(cpu[label], old) for label, old in before.items())
        errors = max(updates, default=None), max(states, default=None)
        self._report.steps += (Step(len(self._report.steps) + 1, *errors, loss, own_loss, wrong),)

    def report(self) -> TrainingReport:
        if not self._report.steps:
            raise ValueError("batches is empty, so there is no step to compare")
        if not self._has_moved:
            self._report._weaken(
                "nothing_compared", "no step changed any parameter: the rate is too small for the dtype"
            )
        return self._report

    def on_cpu(self, setting: Setting, wanted: Collection[str]) -> Values | None:
        assert self._start is not None
        with optional_run():
            trainer = Trainer(self._case, self._optimizer, self._names, Setting(setting.dtypes), on_device=False)
            trainer.adopt(self._start, setting.perturb)
            with setting.context():
                trainer.step()
            return {label: values for label, values in trainer.values().items() if label in wanted}
        return None

    def on_device(self, setting: Setting, wanted: Collection[str]) -> Values | None:
        return None  # a fused optimizer's state cannot be copied

    def _check_layers(self, batch: Any) -> str | None:
        """Judge the forward and backward passes at this step's weights, and return what is wrong."""
        reference = self._reference.objective
        is_ported = self._case.port is not contextlib.nullcontext  # only the device's copy has an instance's patches
        model = reference if self._case.is_same_code and not is_ported else self._forced.objective
        with self._forced.holding() if is_ported else contextlib.nullcontext():
            report = layers.against_model(model, ((batch,), {}), reference, self._options, quiet=True)
        for weakness in report.weaknesses:
            self._report._weaken(*weakness)
        for entry in report._allowances:
            self._report._allow(entry | {"where": f"{self._name}, {entry['where']}"})
        if (first := report.first_divergence) is None or report._failure is None:
            return None
        name = first.name.removeprefix("model").lstrip(".") if first.name.startswith("model") else "the loss function"
        lines = first.detail, *(report.operator._lines() if report.operator else ())
        self._report._failure, self._report._detail = report._failure, "\n".join(lines)
        return str(dataclasses.replace(first, name=name))

    def _losses(self, batch: Any) -> tuple[float, float | None, list[LeafComparison]]:
        """Run the reference forward and backward, and a whole step of the device alone, with the same draws."""
        before, draws = RandomState(), dict[Any, Any]()
        sharing = SharedDraws(draws, lambda: 0, torch.clone)
        loss, own_loss = self._reference.backward(batch, sharing), None
        after = RandomState()
        if sharing.turned_off:
            note = f"Randomness inside {some(sorted(sharing.turned_off))} was turned off on both sides"
            self._report.notes += () if note in self._report.notes else (note,)
        before.restore()
        with catching(on_device=True) as errors:
            if not self._free_has_failed:
                own_loss = self._free.backward(batch, SharedDraws(draws, lambda: 0))
                self._free.step()
        self._free_has_failed |= bool(errors)
        after.restore()
        return loss, own_loss, [contract.failure(("training on its own", contract.raised(error))) for error in errors]

    def _device_step(self, start: Start) -> tuple[Values, list[LeafComparison]]:
        with catching(on_device=True) as errors, backend().cpu_fallbacks() as fallbacks:
            self._forced.take_gradients_and_state(start)
            self._forced.step()
        if errors:
            self.is_stopped = True
            return {}, [contract.failure(("the optimizer", contract.raised(errors[0])))]
        is_refused = fallbacks and not self._options.allow_cpu_fallback
        problems = [contract.failure(("the optimizer", contract.fallback_problem(fallbacks)[1]))] if is_refused else []
        ours, theirs = self._forced.uncleared(), self._reference.uncleared()
        for name in sorted(ours ^ theirs):
            text = f"only {'the device' if name in ours else 'the reference'} keeps it after zero_grad()"
            problems.append(contract.failure((f"gradient of {name}", text)))
        return self._forced.values(), problems

    def _judge(self, actual: Values, cpu: Values, before: Values) -> list[LeafComparison]:
        def run(dtypes: Dtypes) -> Values | None:
            found = self.on_cpu(Setting(dtypes), actual)
            return found if found and found.keys() == actual.keys() else None

        found, self.wide = find_truth(widenings(self._reference.parameters.values()) if actual else (), run)
        truth = found or cpu
        values = {key: Value(key, each, truth[key], cpu[key], before.get(key)) for key, each in actual.items()}
        return list(judge(values, self, self._case.rules).values())
