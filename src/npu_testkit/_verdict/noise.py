"""Measuring how far rounding moves each element, and what a 16-bit kernel does where nothing is rounded."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from npu_testkit._base.operands import HALVES
from npu_testkit._device.backend import OperandBits
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Rules
from npu_testkit._execution.precision import AS_FP32, autocast_dtype
from npu_testkit._execution.sampling import typical_size
from npu_testkit._execution.setting import Setting
from npu_testkit._layout.rounding import round_mantissa
from npu_testkit._verdict import thresholds
from npu_testkit._verdict.choices import Choice, choosing
from npu_testkit._verdict.evidence import Noise, Value
from npu_testkit._verdict.measures import errors_of, finite, real, rms
from npu_testkit._verdict.perturbation import Jitter, rounded_results, shortened_operands
from npu_testkit._verdict.subject import Results
from npu_testkit._verdict.thresholds import DEVIATION, ROUNDING, rounding
from npu_testkit._verdict.truth import Truth

_HALF = torch.finfo(torch.float16)


def _operand_bits(truth: Truth, rules: Rules) -> OperandBits | None:
    """Return how the device shortens fp32 operands, if it does and that may be allowed for."""
    dtypes, bits = truth.subject.dtypes, rules.operand_bits or backend().operand_bits()
    # 16-bit code often widens the operands of a matrix product, as attention does.
    applies = bits.matmul is not None or (bits.conv is not None and (not dtypes or torch.float32 in dtypes))
    return bits if applies and rules.allows("hf32") else None


def with_shortened_operands(truth: Truth, wanted: Collection[Any], rules: Rules) -> Results:
    """Run the reference at the device's dtypes, with the operands of its products as the device has them."""
    if (bits := _operand_bits(truth, rules)) is None:
        return {}

    def shorten(operand: torch.Tensor, kept: int) -> torch.Tensor:
        if bits.by_fp16 and kept == bits.matmul:
            return operand.clamp(_HALF.min, _HALF.max).half().to(operand.dtype)
        return round_mantissa(operand, kept)

    return truth.run(wanted, shortened_operands(bits, shorten, torch.float32), wide=False) or {}


def measure(truth: Truth, known: dict[Any, Noise], source: str, count: int, rules: Rules) -> dict[Any, Noise]:
    """Return the noise of the same values with `count` runs of this kind. The runs decide as the truth does."""
    moves = {key: getattr(noise, source) for key, noise in known.items()}
    for number in range(min(map(len, moves.values())), count) if truth.can_rerun() else ():
        if source == "tables" and number and not any(move.any() for each in moves.values() for move in each):
            break
        for key, got in (_perturbed_run(truth, moves, source, number, rules) or {}).items():
            moves[key] += (finite(errors_of(got, truth.values[key].against(truth.values[key].truth))),)
    return {key: noise._replace(**{source: moves[key]}) for key, noise in known.items()}


def _perturbed_run(truth: Truth, wanted: Collection[Any], source: str, number: int, rules: Rules) -> Results | None:
    jitter, autocast = Jitter(f"{source} {number}"), rounding(autocast_dtype() or torch.int8)

    def freeze(own: Choice) -> torch.Tensor | None:
        if (known := truth.known(own)) and own.operand.dtype in ROUNDING:
            known.moves.setdefault(source, []).append(own.operand - known.operand)
        return known.decision if known else None

    def move(values: torch.Tensor, dtype: torch.dtype, _: bool) -> torch.Tensor:
        return jitter.moved(values, DEVIATION * max(rounding(dtype), autocast)) if rounding(dtype) else values

    if source == "inputs":
        modes = [choosing(freeze)]
        if bits := _operand_bits(truth, rules):
            modes += [shortened_operands(bits, lambda x, kept: jitter.moved(x, DEVIATION / 2 / 2**kept), torch.float64)]
        return truth.run(wanted, *modes, perturb=move)
    dtype = truth.dtype if source == "operators" else torch.promote_types(truth.dtype, torch.float32)
    return truth.run(wanted, choosing(freeze), rounded_results(jitter, dtype, tables_only=source == "tables"))


def among_gradients(value: Value, values: Iterable[Value], moves: Sequence[torch.Tensor] = ()) -> Value:
    """A gradient of zero, as of a query with one key, is a difference of terms as large as the other gradients.

    The truth may hold its own rounding in place of zero. `moves` of the inputs draw that anew.
    """
    if not value.is_gradient or value.usual or value.truth is None or not value.truth.numel():
        return value
    if (size := rms(real(value.truth))) * thresholds.GROSS > max(map(rms, moves), default=0):
        return value
    group = [each for each in values if each.is_gradient and each.group == value.group]
    usual = max(typical_size(known) for each in group for known in (each.truth, each.cpu) if known is not None)
    is_zero = size <= thresholds.FAR * rounding(value.truth.dtype) * usual
    return dataclasses.replace(value, usual=usual) if is_zero else value


def in_fp32(truth: Truth, wanted: Collection[Any]) -> Results:
    """Return the device's results when it is given its 16-bit inputs as fp32; none if it does not take them."""
    return _on_device(truth, wanted, Setting(AS_FP32))


def nearby_errors(truth: Truth, wanted: Collection[Any]) -> Results:
    """Return the errors of the device in fp32, from inputs that are a few steps away."""
    jitter = Jitter("nearby")

    def move(values: torch.Tensor, dtype: torch.dtype, _: bool) -> torch.Tensor:
        if dtype not in HALVES:
            return values
        sizes = (1 + Jitter("sizes").uniform(values)) / 2 * thresholds.NEARBY * ROUNDING[dtype]
        # Whole numbers may be positions, labels or masks.
        return values if torch.equal(values, values.round()) else jitter.moved(values, sizes)

    results = _on_device(truth, wanted, Setting(AS_FP32, perturb=move))
    truths = truth.run(results, perturb=move) if results else None
    return {key: errors_of(results[key], expected) for key, expected in (truths or {}).items()}


def _on_device(truth: Truth, wanted: Collection[Any], setting: Setting) -> Results:
    if not (truth.wide and truth.subject.dtypes & HALVES):
        return {}
    results = truth.subject.on_device(setting, wanted) or {}
    return {key: got for key, got in results.items() if got.shape == truth.values[key].actual.shape}
