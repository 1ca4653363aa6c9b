"""What the judge and the allowances share after a miss: the open values, and further runs of the two sides."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from functools import cached_property
from typing import Any, Literal, Protocol

import torch

from npu_testkit._base.operands import HALVES
from npu_testkit._compare.result import LeafComparison
from npu_testkit._compare.standard import Standard
from npu_testkit._device.backend import OperandBits
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Rules
from npu_testkit._execution.interception import Interceptor, Rule
from npu_testkit._execution.precision import Dtypes, autocast_dtype
from npu_testkit._execution.sampling import sample
from npu_testkit._execution.setting import Perturbation, Setting
from npu_testkit._verdict import noise
from npu_testkit._verdict.choices import Choice, Decide, choosing
from npu_testkit._verdict.same_function import DtypeUse
from npu_testkit._verdict.systematic import unanimous_factor
from npu_testkit._verdict.thresholds import ROUNDING, rounding
from npu_testkit._verdict.value import Miss, Value, first_look

Results = Mapping[Any, torch.Tensor]
Source = Literal["inputs", "backward", "operators"]
"""What a perturbed run moves. Each includes those before it."""

_SAMPLE = 2**13


class Runs(Protocol):
    """Further runs of one call. Each returns the wanted results by key, or None if it cannot be made.

    Attributes:
        dtypes: Those of the call's float inputs.
        wide: The conversions that gave the truth; empty if there is no run in higher precision.
        same_code: The device and the CPU run the same function.
        draws: The reference draws random numbers that depend on the dtype.
    """

    dtypes: set[torch.dtype]
    wide: Dtypes
    same_code: bool
    draws: bool

    def on_cpu(self, setting: Setting, wanted: Collection[Any]) -> Results | None: ...
    def on_device(self, setting: Setting, wanted: Collection[Any]) -> Results | None: ...


def needs_inquiry(value: Value, leaf: LeafComparison) -> bool:
    """A pass needs one too if it looks scaled, or if the truth may have overflowed or be another function."""
    is_narrow = value.truth is not None and value.truth.dtype == torch.float16
    return not leaf.passed or is_narrow or looks_scaled(value) or (value.cpu is not value.actual and _is_apart(value))


def looks_scaled(value: Value) -> bool:
    return value.truth is not None and unanimous_factor(value.actual, value.truth, value.actual.dtype) != 1


def _is_apart(value: Value) -> bool:
    if value.is_gradient or value.cpu is None or value.truth is None or value.cpu.shape != value.truth.shape:
        return False
    part = Value(value.label, sample(value.cpu, _SAMPLE), None)
    return not first_look(part, sample(value.truth, _SAMPLE), Rules().standard).passed


class Inquiry:
    """The state of one judgement.

    Attributes:
        misses: The values that no allowance has passed yet.
        allowed: The name of the allowance that passed each of the others that missed.
        choices: The steps and selections in the truth's run.
        beside_input: Runs from just beside the input, in which a gradient jumped.
        obstacle: Why further runs are impossible, once that is known.
    """

    def __init__(self, values: Mapping[Any, Value], missed: Collection[Any], runs: Runs, rules: Rules) -> None:
        self.values, self.runs, self.rules = dict(values), runs, rules
        self.wide, self.obstacle = runs.wide, ""
        self.allowed: dict[Hashable, str] = {}
        self.choices: list[Choice] = []
        self.beside_input: list[Results] = []
        self._truth_rules: list[Rule] = []
        self._samples: dict[Source, list[Results | None]] = {}
        self._is_surveyed = False
        self.misses = {key: Miss(values[key], self.standard(key)) for key in missed}
        if self.wide and any(map(_is_apart, values.values())):
            self._keep_the_function()

    def standard(self, key: Hashable) -> Standard:
        return self.rules.standard._at(self.values[key].label)

    def allows(self, name: str) -> bool:
        return self.rules.allowances is None or name in self.rules.allowances

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype in which the device computes."""
        dtypes = [*self.runs.dtypes, autocast_dtype()]
        given = [dtype for dtype in dtypes if dtype in ROUNDING] or [
            value.actual.dtype for value in self.values.values()
        ]
        return max((dtype for dtype in given if dtype in ROUNDING), key=rounding, default=torch.float32)

    @cached_property
    def operand_bits(self) -> OperandBits | None:
        """How the device shortens fp32 operands, if it does and that may be allowed for."""
        has_fp32 = not self.runs.dtypes or torch.float32 in self.runs.dtypes
        bits = self.rules.operand_bits or backend().operand_bits()
        # 16-bit code often widens the operands of a matrix product, as attention does.
        applies = bits.matmul is not None or (bits.conv is not None and has_fp32)
        return bits if applies and self.allows("hf32") else None

    def run(
        self,
        *rules: Rule,
        wide: bool = True,
        perturb: Perturbation | None = None,
        wanted: Collection[Any] | None = None,
    ) -> Results | None:
        """Run the reference again. By default only the results that still miss are returned."""
        rules = (*rules, *self._truth_rules) if wide else rules
        setting = Setting(self.wide if wide else {}, perturb=perturb)
        if rules:
            mode = Interceptor(*rules)
            setting = dataclasses.replace(setting, context=lambda: mode)
        results = self.runs.on_cpu(setting, self.misses if wanted is None else wanted)
        return results and {key: got for key, got in results.items() if got.shape == self.values[key].actual.shape}

    def can_rerun(self) -> bool:
        """Make the first further run of the truth, which finds its choices."""
        if not self._is_surveyed:
            self._is_surveyed = True
            is_same_run = bool(self.wide and not self._truth_rules)
            if is_same_run or self._dtype_use:
                results = self._survey(lambda _: None)
                self._require_repeat(results, {key: value.truth for key, value in self.values.items() if is_same_run})
                if results and not self.obstacle:
                    self._set_truth(results, "" if self.wide else "same_as_cpu", every=not is_same_run)
        return not self.obstacle

    def steer(self, decide: Decide, name: str) -> None:
        """Have the truth decide as `decide` says, from now on, and judge all values against that."""
        if any(self._differs(choice, decide(choice)) for choice in self.choices) and (results := self._survey(decide)):
            self._samples.clear()
            self.beside_input.clear()
            self._set_truth(results, name)

    def following(self, decide: Decide = lambda choice: choice.steered) -> Rule:
        """Return a rule for one run that is told, for each choice, what `decide` makes of the truth's."""
        return choosing(lambda own: decide(known) if (known := self._known(own)) else None)

    def perturbed(self, source: Source, count: int) -> list[Results]:
        """Return runs of the truth that err as rounding may, and decide as the truth does."""
        source = source if self.wide else "operators"  # an input in its own dtype cannot move by one rounding
        runs = self._samples.setdefault(source, [])
        while len(runs) < count and None not in runs:
            runs.append(self._perturbed_run(source, noise.Jitter(f"{source} {len(runs)}")))
        return [run for run in runs[:count] if run]

    def uncertainty(self, choice: Choice, count: int) -> torch.Tensor | None:
        """Return how far rounding may have moved an operand on the device; None if it is exact."""
        if choice.operand.dtype not in ROUNDING or self._is_exact(choice):
            return None
        if len(choice.moves) < count and choice in self.choices:
            self.perturbed("inputs", count)
        known = self._known(choice)
        return known.uncertainty(self.dtype if self.wide else choice.operand.dtype) if known else None

    @cached_property
    def device_choices(self) -> list[Choice]:
        found: list[Choice] = []
        mode = Interceptor(choosing(found.append))
        return found if self.runs.on_device(Setting(context=lambda: mode), self.values) is not None else []

    @cached_property
    def device_in_fp32(self) -> Results:
        """The device's results when it is given its 16-bit inputs as fp32; empty if it does not take them."""
        results = self.runs.on_device(Setting(dict.fromkeys(HALVES, torch.float32)), self.values) or {}
        return {
            key: got
            for key, got in results.items()
            if got.dtype not in HALVES and got.shape == self.values[key].actual.shape
        }

    def _is_exact(self, choice: Choice) -> bool:
        """A value that needs no more bits than the device has was not rounded there. fp32 may be the storage itself."""
        narrow = [dtype for dtype in self.runs.dtypes if self.wide.get(dtype) == choice.operand.dtype]
        return bool(self.wide) and choice.fits_in(max(narrow, key=rounding, default=torch.float16))

    def _known(self, own: Choice) -> Choice | None:
        known = self.choices[own.position] if own.position < len(self.choices) else None
        return known if known and known.is_like(own) and known.operand.shape == own.operand.shape else None

    @staticmethod
    def _differs(choice: Choice, decision: torch.Tensor | None) -> bool:
        return decision is not None and not torch.equal(decision, choice.decision)

    def _survey(self, decide: Decide) -> Results | None:
        found: list[Choice] = []

        def note(choice: Choice) -> torch.Tensor | None:
            if known := self._known(choice):
                choice.steered, choice.moves = known.steered, known.moves
            decision = decide(choice)
            choice.steered = choice.steered if decision is None else decision
            found.append(choice)
            return choice.steered

        results = self.run(choosing(note), *([] if self.wide else [noise.rounded_once()]), wanted=self.values)
        self.choices = self.choices if results is None else found
        return results

    def _perturbed_run(self, source: Source, jitter: noise.Jitter) -> Results | None:
        def freeze(own: Choice) -> torch.Tensor | None:
            if (known := self._known(own)) and own.operand.dtype in ROUNDING:
                known.moves.append(own.operand - known.operand)
            return known.decision if known else None

        rules, autocast = [choosing(freeze)], rounding(autocast_dtype() or torch.int8)
        if not self.wide:
            rules.append(noise.rounded_once(jitter))
        elif source != "inputs":
            rules.append(noise.noisy_operands(jitter, rounding(self.dtype), forward=source == "operators"))
        if bits := self.operand_bits:
            rules.append(noise.shortened_operands(bits, lambda x, kept: jitter(x, 2.0 ** -(kept + 1)), torch.float64))

        def perturb(values: torch.Tensor, dtype: torch.dtype, _: bool) -> torch.Tensor:
            return jitter(values, rounding(dtype) and max(rounding(dtype), autocast))

        wanted = {*self.misses, *(key for key, value in self.values.items() if looks_scaled(value))}
        return self.run(*rules, perturb=perturb if self.wide else None, wanted=wanted)

    def _require_repeat(self, again: Results | None, first: Mapping[Any, torch.Tensor | None]) -> None:
        """If the reference keeps state, its drift would pass for rounding."""
        if again is None:
            self.obstacle = "the reference cannot be run with its operators watched, as a @golden function cannot"
        for key, got in (again or {}).items():
            value = self.values[key]
            if first.get(key) is None or value.is_gradient:
                continue
            if not first_look(Value("", got.to(value.actual.dtype), None), first[key], Rules().standard).passed:
                self.obstacle = "the reference gives other results on every call: it keeps state, or draws at random"

    @cached_property
    def _dtype_use(self) -> DtypeUse | None:
        use = DtypeUse(self.wide)
        first = {
            key: value.cpu for key, value in self.values.items() if value.cpu is not None and not value.is_gradient
        }
        self._require_repeat(self.run(use.observe, wide=False, wanted=first) if first else {}, first)
        return None if self.obstacle else use

    def overflow_in_truth(self, key: Hashable) -> str:
        """Return the operator in which a reference overflows, if that has no run in higher precision to show it."""
        truth = self.values[key].truth
        is_narrow = not self.runs.same_code and truth is not None and truth.dtype == torch.float16
        return self._dtype_use.overflow if is_narrow and self._dtype_use else ""

    def _keep_the_function(self) -> None:
        if (use := self._dtype_use) and (self.runs.draws or use.is_essential):
            self.wide = {}
            self._set_truth(self.run(wide=False, wanted=self.values) or {}, "")
        elif use:
            self._truth_rules.append(use.restore)
            self.can_rerun()

    def _set_truth(self, results: Results, name: str, *, every: bool = True) -> None:
        """Judge afresh against other results. A miss that they pass is put down to the allowance `name`, if any."""
        for key, truth in results.items():
            if (old := self.values[key]).truth is not None and not every:
                continue
            value = self.values[key] = dataclasses.replace(old, truth=truth)
            if self.allowed.get(key) in ("same_as_cpu", "hf32") and self.runs.same_code:
                continue
            earlier = self.misses.pop(key, None)
            if not first_look(value, truth, self.standard(key)).passed:
                if name == "same_as_cpu" and not earlier:
                    continue
                self.allowed.pop(key, None)
                self.misses[key] = Miss(value, self.standard(key))
                self.misses[key].matches_cpu = bool(earlier and earlier.matches_cpu)
            elif earlier and name:
                self.allowed[key] = name
