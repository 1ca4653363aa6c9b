"""Judging the device's values against a recording, which is no more exact than the device.

A value that meets the standard against the recording passes. For one that misses, its module alone is run on the CPU
in higher precision. That is the device's own code, faults and all, so it counts as the truth only if the recorded
value passes against it too. Otherwise the recording is the truth.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch

from npu_testkit._checks.layers.alone import Alone
from npu_testkit._checks.layers.measurements import Measurement, Seen
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.reruns import Reruns
from npu_testkit._checks.layers.trace import Call, Key, Role, Source, Value, load
from npu_testkit._checks.recordings.reading import Recording
from npu_testkit._compare.api import evaluate
from npu_testkit._compare.result import LeafComparison
from npu_testkit._execution.case import Rules
from npu_testkit._execution.running import optional_run
from npu_testkit._execution.setting import Setting
from npu_testkit._verdict import evidence as judged, judge
from npu_testkit._verdict.distance import gain, relative_error
from npu_testkit._verdict.truth import find_truth

_WRONG_IN_A_ROW = 5  # with other weights every module is wrong, and each would get all the judge's further runs

_NOT_TRIED = "earlier modules are wrong, so no run in higher precision was made, and rounding may explain this"
_NO_RUN = "the module cannot be run by itself on the CPU, so the recording had to serve as the truth"
_OTHER_FUNCTION = (
    "the device agrees with this module's code on the CPU in higher precision, and the recording does not: "
    "the code or the weights differ, or the machine that recorded is the one that is wrong"
)


class Verdicts(Seen):
    """`store` keeps the values that miss until they are settled."""

    def __init__(self, runs: Reruns, recording: Recording, store: Callable[[torch.Tensor], Source]) -> None:
        super().__init__(runs)
        self._recording, self._store = recording, store
        self._missed: dict[tuple[Call, bool], dict[Key, Source]] = defaultdict(dict)
        self._settled: dict[tuple[int, int], LeafComparison] = {}

    def see_device(self, value: Value, actual: torch.Tensor) -> None:
        # A port may work in place where the recorded code does not. If that does harm, it shows at the next use.
        if value.role is Role.CHANGED and value.call.parent and not self._runs.trace.of(value.call, value.role):
            return
        measurement, recorded = self.by_key.setdefault(value.key, Measurement(value)), value.tensor
        if actual is recorded:
            return
        is_given = value.call.parent is None and value.role is Role.INPUT
        if self._recording.is_partial and value.producer.parent is None and not is_given:
            measurement.error = relative_error(actual, recorded) if actual.shape == recorded.shape else math.inf
        elif not self._has_other_form(value, actual, same_code=False):
            measurement.error, measurement.gain = relative_error(actual, recorded), gain(actual, recorded)
            whole = self._judged(value, actual, recorded, recorded)
            leaf = judge.look(whole, self._rules, trusted=True)
            if leaf and not self._rules.standard._at(whole.label)._needs_baseline:
                measurement.leaf = leaf
            else:
                self._missed[value.producer, value.call.recomputed][value.key] = self._store(actual)

    def settle(self, outcome: Outcome) -> None:
        def turn(key: Key) -> tuple[bool, float]:
            return key[1].phase == "backward", self.by_key[key].value.order

        self._runs.progress.start("modules that missed", len(self._missed))
        wrong: list[tuple[bool, float]] = []
        for (call, is_repeat), actuals in sorted(self._missed.items(), key=lambda item: min(map(turn, item[1]))):
            self._runs.progress.tick()
            # A checkpoint computes its values twice, and the second time may stop halfway.
            twins = {key: (id(self.by_key[key].value.source), id(source)) for key, source in actuals.items()}
            leaves = {key: self._settled[twins[key]] for key in actuals if is_repeat and twins[key] in self._settled}
            if rest := {key: load(source) for key, source in actuals.items() if key not in leaves}:
                is_late = sum(earlier < min(map(turn, rest)) for earlier in wrong) >= _WRONG_IN_A_ROW
                leaves |= self._by_recording(rest, _NOT_TRIED) if is_late else self._by_truth(outcome, call, rest)
            for key, leaf in leaves.items():
                named = dataclasses.replace(leaf, path=self.by_key[key].value.describe())
                self.by_key[key].leaf = self._settled[twins[key]] = named
            failures = [turn(key) for key, leaf in leaves.items() if not leaf.passed]
            wrong = [*wrong, min(failures)] if failures else []
        # With all modules recorded, such a call is checked as part of its caller.
        for call in self._runs.trace.calls.values() if self._recording.is_partial and not outcome.error else ():
            if call.parent is self._runs.trace.root and call not in outcome.matched and not call.recomputed:
                text = "the device makes no such call with inputs of these shapes, so it could not be compared"
                outcome.add(call, "forward", call.key, "the call", text)

    def _by_truth(self, outcome: Outcome, call: Call, actuals: dict[Key, torch.Tensor]) -> dict[Key, LeafComparison]:
        values = [self.by_key[key].value for key in actuals]
        alone, truths = None, {}
        with optional_run():
            alone = Alone(self._runs, outcome, call, values)
            own = {key: value for value in values if (key := alone.key_of(value))}
            found, alone.wide = find_truth(alone.widenings, lambda dtypes: alone.on_cpu(Setting(dtypes), own) or None)
            truths = {key: truth for key, truth in (found or {}).items() if truth.shape == own[key].source.shape}
        if alone is None or not truths:
            return self._by_recording(actuals, _NO_RUN)

        def verdicts(sides: dict[Key, torch.Tensor], runs: Any, rules: Rules) -> dict[Key, LeafComparison]:
            given = {
                key: self._judged(own[key], side, truths[key], own[key].tensor if runs is alone else None)
                for key, side in sides.items()
            }
            return judge.judge(given, runs, rules)

        ours = {key: actuals[own[key].key] for key in truths}
        theirs = {key: _no_wider(own[key].tensor, ours[key].dtype) for key in truths}
        recording_rules = Rules(operand_bits=self._recording.operand_bits)
        checked = verdicts(theirs, _Elsewhere(alone), recording_rules)
        confirmed = {key: ours[key] for key, leaf in checked.items() if leaf.passed}
        # If the recording confirms the truth only weakly, other code might have passed too.
        leaves = {
            own[key].key: dataclasses.replace(leaf, weaknesses=leaf.weaknesses or checked[key].weaknesses)
            for key, leaf in verdicts(confirmed, alone, self._rules).items()
        }
        for key in truths.keys() - confirmed.keys():
            agrees = evaluate(ours[key], truths[key])
            leaves |= self._by_recording({own[key].key: ours[key]}, _OTHER_FUNCTION if agrees else "")
        return self._by_recording({key: each for key, each in actuals.items() if key not in leaves}, _NO_RUN) | leaves

    def _by_recording(self, actuals: dict[Key, torch.Tensor], note: str) -> dict[Key, LeafComparison]:
        leaves, rules = {}, dataclasses.replace(self._rules, allowances=frozenset())
        for key, actual in actuals.items():
            value = self.by_key[key].value
            whole = self._judged(value, actual, value.tensor, value.tensor)
            leaf = judge.judge({key: whole}, _Elsewhere(), rules)[key]
            leaves[key] = dataclasses.replace(leaf, notes=(*leaf.notes, note)) if note and not leaf.passed else leaf
        return leaves

    def _judged(
        self, value: Value, actual: torch.Tensor, truth: torch.Tensor, recorded: torch.Tensor | None
    ) -> judged.Value:
        """The recording plays the CPU's part for a standard that is stated against the reference at the same dtype."""
        whole = self._whole(value, actual, truth)
        standard = self._rules.standard._at(whole.label)
        return dataclasses.replace(whole, cpu=recorded) if standard._same_dtype or standard._needs_baseline else whole


def _no_wider(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A recording in fp32 agrees with a model in bf16 only as far as bf16 goes."""
    return values.to(dtype) if values.is_floating_point() and dtype.itemsize < values.itemsize else values


class _Elsewhere:
    """The judge's `Subject` for a recording, whose machine cannot be asked again. Without `alone` it has no runs."""

    draws = False

    def __init__(self, alone: Alone | None = None) -> None:
        self._alone, self.same_code = alone, bool(alone and alone.same_code)
        self.wide, self.dtypes = (alone.wide, alone.dtypes) if alone else ({}, set())

    def on_cpu(self, setting: Setting, wanted: Collection[Key]) -> dict[Key, torch.Tensor] | None:
        return self._alone.on_cpu(setting, wanted) if self._alone else None

    def on_device(self, setting: Setting, wanted: Collection[Key]) -> None:
        return None
