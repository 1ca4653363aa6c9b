"""From the runs' measurements to a report: which call has which error, and in which order."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import cast

from torch import nn

from npu_testkit._checks.layers.measurements import Measurement
from npu_testkit._checks.layers.outcome import Problem
from npu_testkit._checks.layers.report import LayerReport
from npu_testkit._checks.layers.rows import Difference, Divergence, LayerRow
from npu_testkit._checks.layers.runs import Check
from npu_testkit._checks.layers.saved_inputs import inputs_of
from npu_testkit._checks.layers.trace import Call, Phase, Role, Value
from npu_testkit._compare.result import Comparison, Weakness
from npu_testkit._device.selection import backend
from npu_testkit._report.passes import allowance
from npu_testkit._verdict.weak_checks import lacks_numbers

_COLUMNS: dict[Phase, str] = {"forward": "output", "backward": "input_gradient"}


def summarise(check: Check) -> tuple[LayerReport, Call | None]:
    """Return the report, and the call that is wrong first."""
    model = cast(nn.Module, check.case.subject.function)
    types = {name: type(module).__name__ for name, module in model.named_modules()}
    shown = _shown_calls(check)
    counts: Counter[str] = Counter()
    numbers: dict[Call, int] = {}
    for call in dict.fromkeys(shown.values()):
        numbers[call] = counts[call.name]
        counts[call.name] += 1

    leaves = [(_where(m.value), m.leaf) for m in check.measurements.values() if m.leaf]
    judged = (Weakness(kind, f"{where}: {text}") for where, leaf in leaves for kind, text in leaf.weaknesses)
    findings = _findings(check, shown)
    divergences: dict[tuple[Call, Phase], Divergence] = {}
    for finding in findings:
        call, leaf = finding.call, finding.leaf
        if (call, finding.phase) not in divergences:
            detail = str(Comparison((leaf,), _notice=None))
            divergence = Divergence(call.name, finding.phase, numbers[call], types[call.name], leaf.path, detail)
            divergences[call, finding.phase] = divergence

    rows = tuple(_rows(check, shown, numbers, types, counts))
    notes = list(check.notes)
    if one_sided := [row for row in rows if row.ran_on != "both"]:
        first = one_sided[0]
        notes.append(
            f"The sides took different paths: {len(one_sided)} call(s) ran on one side only, first {first.name} on the "
            f"{first.ran_on}. Each was checked as part of its caller"
        )
    report = LayerReport(
        rows,
        tuple(divergences.values()),
        tuple(notes),
        weaknesses=(*check.weaknesses, *_nan_weakness(check), *judged),
        _device=backend().info,
        _limit_used=max((leaf.limit_used for _, leaf in leaves if leaf.limit_used is not None), default=None),
        _allowances=tuple(allowance(where, dataclasses.asdict(leaf)) for where, leaf in leaves if leaf.allowance),
        _same_operators=check.same_operators,
    )
    if not findings:
        return report, None
    call, report._failure = findings[0].call, Comparison((findings[0].leaf,), "compare_layers")
    if outline := check.outcome.outlines.get((call, Role.INPUT)):
        report._inputs = inputs_of(call, check.trace, outline)
    return report, call


def _where(value: Value) -> str:
    return value.describe() + f" of {value.call.name or 'the model'}" * (value.producer is value.call)


def _shown_calls(check: Check) -> dict[Call, Call]:
    """Map each call to the one in whose row it shows: itself, or the call that a checkpoint's recomputation repeats."""
    waiting: dict[str, list[Call]] = defaultdict(list)
    shown = {}
    for call in check.trace.calls.values():
        earlier = waiting[call.name]
        if call.recomputed and earlier:
            shown[call] = earlier.pop() if len(earlier) > 1 else earlier[0]
        else:
            shown[call] = call
            earlier.append(call)
    return shown


def _findings(check: Check, shown: dict[Call, Call]) -> list[Problem]:
    failures = ((each.value, each.failure) for each in check.measurements.values())
    wrong = (Problem(value.producer, value.role.phase, value.order, leaf) for value, leaf in failures if leaf)
    findings = (each._replace(call=shown[each.call]) for each in (*wrong, *check.outcome.problems))
    return sorted(findings, key=lambda finding: (finding.phase == "backward", finding.order))


def _nan_weakness(check: Check) -> Iterator[Weakness]:
    """Agreeing on NaN proves little. Once there is one it spreads, so the last value of each phase tells."""
    trace = check.trace
    gradients = (m.value for m in check.measurements.values() if m.value.role.phase == "backward")
    last = max(gradients, key=lambda value: value.order, default=None)
    for value in (*trace.of(trace.root, Role.OUTPUT).values(), *([last] if last else [])):
        tensor = value.tensor
        if tensor.is_floating_point() and tensor.isnan().any():
            yield Weakness("reference_nan", f"the reference itself has NaN in the {_where(value)}, and NaN matches NaN")
            return
        if (text := lacks_numbers(tensor)) and any(
            m.value is value and not m.error for m in check.measurements.values()
        ):
            yield Weakness("nothing_compared", f"{_where(value)}: {text}")


def _rows(
    check: Check, shown: dict[Call, Call], numbers: dict[Call, int], types: dict[str, str], counts: Counter[str]
) -> Iterator[LayerRow]:
    measured: dict[tuple[Call, str], list[Measurement]] = defaultdict(list)
    for measurement in check.measurements.values():
        value = measurement.value
        if value.call.parent is not None or value.role not in (Role.INPUT, Role.UPSTREAM):  # those two are ours
            column = "parameter_gradients" if value.role is Role.PARAMETER_GRADIENT else _COLUMNS[value.role.phase]
            measured[shown[value.producer], column].append(measurement)
    broken = {(shown[problem.call], _COLUMNS[problem.phase]) for problem in check.outcome.problems}
    strays: dict[Call, list[str]] = defaultdict(list)
    for caller, name in check.outcome.strays:
        strays[caller].append(name)
    depths: dict[Call | None, int] = {None: -1}
    for call, number in numbers.items():
        depth = depths[call] = depths[call.parent and shown[call.parent]] + 1
        cells = {
            column: Difference(math.inf, None, False) if (call, column) in broken else _cell(measured[call, column])
            for column in (*_COLUMNS.values(), "parameter_gradients")
        }
        ran_on_both = call in check.outcome.matched or check.outcome.error is not None
        yield LayerRow(call.name, number, types[call.name], depth, "both" if ran_on_both else "reference", **cells)
        for name in strays[call]:
            yield LayerRow(name, counts[name], types[name], depth + 1, "device")
            counts[name] += 1


def _cell(measurements: list[Measurement]) -> Difference | None:
    if not measurements:
        return None
    own = (m for m in measurements if m.value.role not in (Role.INPUT, Role.UPSTREAM))
    drift = max((m.drift for m in own if m.drift is not None), default=None)
    return Difference(max(m.error for m in measurements), drift, all(m.failure is None for m in measurements))
