"""What must hold whatever the values: structure, dtypes, devices, side effects, aliasing, and which gradients exist."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host, same_bits
from npu_testkit._execution.case import Case
from npu_testkit._execution.precision import autocast_dtype
from npu_testkit._execution.record import AFTER, GRADIENT, STORED_GRADIENT, Record
from npu_testkit._execution.setting import UPSTREAM

Problem = tuple[str, str]
"""Where it is, and what is wrong."""


def failure(problem: Problem) -> LeafComparison:
    return LeafComparison(problem[0], passed=False, problem=problem[1])


def raised(error: Exception, clause: str = "") -> str:
    return f"the device raised {type(error).__name__}{clause}: {str(error).strip()[:600]}"


def fallback_problem(operators: tuple[str, ...] | list[str]) -> Problem:
    return "", (
        f"CPU fallback: torch_npu ran {', '.join(operators)} on the CPU, so the CPU was compared with itself "
        "(allow_cpu_fallback=True accepts that)"
    )


def is_opaque(value: object) -> bool:
    """Tell whether a value equals only itself, so that no two runs could give the same one."""
    return value is not None and type(value).__eq__ is object.__eq__ and not isinstance(value, (torch.dtype, type))


def structure_problems(
    case: Case, got: Record, wanted: Record, dtype_of: Callable[[str], torch.dtype]
) -> Iterator[Problem]:
    """Yield what keeps the outputs from being compared by value."""
    for path in got.types.keys() - wanted.types.keys():
        yield path, f"only the device returns it; the reference returns {', '.join(wanted.types) or 'nothing'}"
    for path, kind in wanted.types.items():
        if path not in got.types:
            yield path, f"only the reference returns it; the device returns {', '.join(got.types) or 'nothing'}"
        elif (path in got.results) != (path in wanted.results):
            yield path, f"the device returns {got.types[path]}, and the reference {kind}"
        elif path in got.results:
            if problem := form_problem(case, got.results[path], wanted.results[path].shape, dtype_of(path)):
                yield path, problem
            elif path in got.tensors and path in wanted.tensors:
                layouts = got.tensors[path].layout, wanted.tensors[path].layout
                if layouts[0] != layouts[1]:
                    yield path, f"layouts differ: {layouts[0]} on the device, {layouts[1]} from the reference"
        elif not (is_opaque(other := wanted.others[path]) or type(other) is torch.device or got.others[path] == other):
            yield path, f"the device returns {got.others[path]!r}, and the reference {other!r}"
    yield from device_problems(case, got)


def form_problem(case: Case, got: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> str:
    if got.shape != shape:
        return f"shapes differ: {tuple(got.shape)} on the device, {tuple(shape)} from the reference"
    # Ascend answers a cast to float64 with float32, and each device has its own rules for autocast.
    lacks_double = (got.dtype, dtype) == (torch.float32, torch.float64) and backend().has_formats
    if (
        got.dtype == dtype
        or (lacks_double and all(tensor.dtype != dtype for tensor in case.inputs.values()))
        or {got.dtype, dtype} == {torch.float32, autocast_dtype()}
    ):
        return ""
    hint = " (if the reference widens on purpose, end it with a cast back)"
    widens = dtype.is_floating_point and dtype.itemsize > got.itemsize
    return f"dtypes differ: {got.dtype} on the device, {dtype} from the reference".replace("torch.", "") + hint * widens


def device_problems(case: Case, got: Record) -> Iterator[Problem]:
    for path, output in () if case.is_test else got.tensors.items():
        if output.device != backend().device and case.subject.resident.isdisjoint(output.aliases):
            yield path, f"it is on the wrong device: {output.device}, not {backend().device}"


def effect_problems(case: Case, got: Record, native: Record, best: Record) -> Iterator[Problem]:
    """Yield the side effects that only one side has. `best` is the reference's run in higher precision."""
    for name in (name for name, intact in got.placed.items() if not intact):
        yield name, "the device wrote outside the view, into memory that belongs to other tensors"
    for name in case.compared:
        # The caller may still hold a tensor that both sides replaced.
        wrote_to_replaced = got.replaced.get(name) and native.replaced.get(name) is False
        if wrote_to_replaced or (name in got.after and name not in native.after and name not in best.after):
            yield AFTER.format(name), "the device changed (mutated) this input in place, and the reference does not"
        elif (
            name not in got.after
            and AFTER.format(name) not in native.undefined
            and all(_shows_change(case, name, record) for record in (native, best))
        ):
            yield AFTER.format(name), "the reference changes (mutates) this input, and the device left it as it was"
    # The device may keep a workspace in an attribute, and another implementation may have other buffers.
    for place in native.state_changes.keys() - got.state_changes.keys():
        if place.startswith("argument") or case.is_same_code:
            yield AFTER.format(place), "the reference stores a value here, and the device does not"
    for place in got.state_changes.keys() - native.state_changes.keys():
        if place.startswith("argument") and "." not in place:
            yield AFTER.format(place), "the device stores a value here, and the reference does not"
    for path, changed in got.upstream.items():
        if changed != best.upstream.get(path, changed):
            side = "the device's" if changed else "only the reference's"
            yield f"{UPSTREAM} of {path}", f"{side} backward changed (mutated) it in place"


def _shows_change(case: Case, name: str, record: Record) -> bool:
    if name not in record.after:
        return False
    before = on_host(case.inputs[name])
    return not same_bits(record.after[name].to(before.dtype), before, any_nan=True)


def aliasing_problems(case: Case, got: Record, wanted: Record) -> Iterator[Problem]:
    firsts: dict[object, str] = {}
    for path, output in () if case.is_test else got.tensors.items():
        if (theirs := wanted.tensors.get(path)) is None:
            continue
        if output.aliases != theirs.aliases:
            sharing = [
                f"shares memory with {' and '.join(names)}" if names else "is a new tensor"
                for names in (output.aliases, theirs.aliases)
            ]
            yield path, f"aliasing differs: the device's {sharing[0]}; the reference's {sharing[1]}"
        # Outputs may be separate parts of one buffer. But a write to one must not change another on the device alone.
        first = firsts.setdefault((output.storage or path, output.offset), path)
        if wanted.tensors[first].storage != theirs.storage:
            yield path, f"aliasing differs: the device's shares memory with {first}; the reference's does not"


def gradient_problems(case: Case, got: Record, wanted: Record) -> Iterator[Problem]:
    """Yield the gradients that only one side has. A gradient of zeros is as good as none."""
    for path in wanted.upstream.keys() - got.upstream.keys():
        if any(map(_matters, wanted.gradients.values())):
            yield path, "gradient missing on the device: it does not require grad, and the reference's does"
    for name in case.shared:
        pairs = {
            GRADIENT.format(name): (got.gradients.get(name), wanted.gradients.get(name)),
            STORED_GRADIENT.format(name): (got.stored_gradients.get(name), wanted.stored_gradients.get(name)),
        }
        for label, (ours, theirs) in pairs.items():
            if ours is None and _matters(theirs):
                yield label, "missing on the device (None), but the reference has one"
            elif theirs is None and _matters(ours):
                yield label, "missing in the reference (None), but the device has one"


def _matters(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and bool((gradient != 0).any())
