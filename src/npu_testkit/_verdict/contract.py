"""What must hold whatever the values: structure, dtypes, devices, side effects, aliasing, and which gradients exist."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import differs, on_host, same_bits
from npu_testkit._execution.copying import storage_key
from npu_testkit._execution.running import UPSTREAM, Run
from npu_testkit._verdict.reference import Reference, after_label, gradient_label, stored_gradient_label

Problem = tuple[str, str]
"""Where it is, and what is wrong."""


def failure(problem: Problem) -> LeafComparison:
    return LeafComparison(problem[0], passed=False, problem=problem[1])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_opaque(value: object) -> bool:
    """Tell whether a value equals only itself, so that no two runs could give the same one."""
    return value is not None and type(value).__eq__ is object.__eq__ and not isinstance(value, (torch.dtype, type))


def structure_problems(run: Run, reference: Reference) -> Iterator[Problem]:
    """Yield what keeps the outputs from being compared by value."""
    native = reference.native
    for path in run.outputs.keys() - native.outputs.keys():
        yield path, f"only the device returns it; the reference returns {', '.join(native.outputs) or 'nothing'}"
    for path, wanted in native.outputs.items():
        if path not in run.outputs:
            yield path, f"only the reference returns it; the device returns {', '.join(run.outputs) or 'nothing'}"
        elif path in native.results and path in run.results:
            if problem := _tensor_problem(path, run, reference):
                yield path, problem
        elif path in native.results or path in run.results:
            kinds = type(run.outputs[path]).__name__, type(wanted).__name__
            yield path, f"the device returns {kinds[0]}, and the reference {kinds[1]}"
        elif not is_opaque(wanted) and not isinstance(wanted, torch.device) and run.outputs[path] != wanted:
            yield path, f"the device returns {run.outputs[path]!r}, and the reference {wanted!r}"


def _tensor_problem(path: str, run: Run, reference: Reference) -> str:
    got, wanted = run.outputs[path], reference.native.outputs[path]
    shapes = tuple(run.results[path].shape), tuple(reference.native.results[path].shape)
    dtypes = run.results[path].dtype, reference.dtype_of(path)
    if shapes[0] != shapes[1]:
        return f"shapes differ: {shapes[0]} on the device, {shapes[1]} from the reference"
    if dtypes[0] != dtypes[1] and not _lacks_double(dtypes, reference):
        hint = " (if the reference widens on purpose, end it with a cast back)"
        widens = dtypes[1].is_floating_point and dtypes[1].itemsize > dtypes[0].itemsize
        return f"dtypes differ: {_name(dtypes[0])} on the device, {_name(dtypes[1])} from the reference" + hint * widens
    if not isinstance(got, torch.Tensor):
        return ""
    if isinstance(wanted, torch.Tensor) and got.layout != wanted.layout:
        return f"layouts differ: {got.layout} on the device, {wanted.layout} from the reference"
    stays = any(name in reference.case.subject.resident for name in run.aliases[path])
    if got.device != backend().device and not reference.case.is_test and not stays:
        return f"it is on the wrong device: {got.device}, not {backend().device}"
    return ""


def _lacks_double(dtypes: tuple[torch.dtype, torch.dtype], reference: Reference) -> bool:
    """Ascend answers a cast to float64 with float32, so only a float64 input can give a float64 result."""
    given = {tensor.dtype for tensor in reference.case.inputs.values()}
    return dtypes == (torch.float32, torch.float64) and backend().has_formats and torch.float64 not in given


def effect_problems(run: Run, reference: Reference, *, aliasing: bool) -> Iterator[Problem]:
    """Yield the side effects that only one side has."""
    case = reference.case
    for name, placed in run.placed.items():
        if not placed.surroundings_intact():
            yield name, "the device wrote outside the view, into memory that belongs to other tensors"
    if case.is_test:
        return
    for name in case.shared:
        changed = differs(run.inputs[name], case.inputs[name])
        if (changed and name not in reference.changed) or _spoils_replaced(name, run, reference):
            yield after_label(name), "the device changed (mutated) this input in place, and the reference does not"
        elif not changed and name in reference.changed_visibly and not _is_close_call(name, reference):
            yield (
                after_label(name),
                "the reference changes (mutates) this input in place, and the device left it as it was",
            )
    yield from _leftover_problems(run, reference)
    for path, gradient in run.upstream.items():
        if path not in reference.best.upstream:
            continue
        before, theirs = reference.upstream[path], reference.best.upstream[path]
        changed = not same_bits(gradient, before.to(gradient.dtype))
        if changed == (not theirs._version or same_bits(theirs.to(before.dtype), before)):
            side = "the device's" if changed else "only the reference's"
            yield f"{UPSTREAM} of {path}", f"{side} backward changed (mutated) it in place"
    if aliasing and reference.has_native:
        for path, names in reference.native.aliases.items():
            if (found := run.aliases.get(path, names)) != names:
                yield (
                    path,
                    f"aliasing differs: the device's {_sharing(found)}; the reference's {_sharing(names)}",
                )
        yield from _overlap_problems(run, reference)


def _overlap_problems(run: Run, reference: Reference) -> Iterator[Problem]:
    """Outputs may be separate parts of one buffer. But a write to one must not change another on the device alone."""
    outputs, theirs = run.output_tensors(), reference.native.output_tensors()
    firsts: dict[object, str] = {}
    for path, tensor in outputs.items() if len(outputs) > 1 else ():
        if path in theirs and not isinstance(key := storage_key(tensor), int):
            first = firsts.setdefault((key, tensor.storage_offset() * tensor.itemsize), path)
            if storage_key(theirs[first]) != storage_key(theirs[path]):
                yield path, f"aliasing differs: the device's shares memory with {first}; the reference's does not"


def _spoils_replaced(name: str, run: Run, reference: Reference) -> bool:
    """Tell whether only the device wrote to a tensor that both sides then replaced. The caller may still hold it."""
    ours, theirs, before = run.replaced.get(name), reference.native.replaced.get(name), reference.case.inputs[name]
    return ours is not None and theirs is not None and differs(ours, before) and not differs(theirs, before)


def _leftover_problems(run: Run, reference: Reference) -> Iterator[Problem]:
    """The device may keep a workspace in an attribute, and another implementation may have other buffers."""
    case, theirs = reference.case, reference.native.leftovers
    for place in theirs:
        is_common = place.startswith("argument") or case.reference.function is case.subject.function
        if is_common and place not in run.leftovers:
            yield after_label(place), "the reference stores a value here, and the device does not"
    for place in run.leftovers:
        if place not in theirs and place.startswith("argument") and "." not in place:
            yield after_label(place), "the device stores a value here, and the reference does not"


def _is_close_call(name: str, reference: Reference) -> bool:
    """Tell whether only the CPU's own rounding changed the input: in higher precision it stays as it was."""
    before = on_host(reference.case.inputs[name])
    return same_bits(reference.expected[after_label(name)].to(before.dtype), before)


def _sharing(names: list[str]) -> str:
    return f"shares memory with {' and '.join(names)}" if names else "is a new tensor"


def gradient_problems(run: Run, reference: Reference) -> Iterator[Problem]:
    """Yield the gradients that only one side has. A gradient of zeros is as good as none."""
    best = reference.best
    stored = run.stored_gradients(), best.stored_gradients()
    for path in best.upstream.keys() - run.upstream.keys():
        if any(_matters(gradient) for gradient in best.gradients.values()):
            yield path, "gradient missing on the device: it does not require grad, and the reference's does"
    for name in reference.case.shared:
        pairs = {
            gradient_label(name): (run.gradients.get(name), best.gradients.get(name)),
            stored_gradient_label(name): (stored[0].get(name), stored[1].get(name)),
        }
        for label, (got, wanted) in pairs.items():
            if got is None and _matters(wanted):
                yield label, "missing on the device (None), but the reference has one"
            elif wanted is None and _matters(got):
                yield label, "missing in the reference (None), but the device has one"


def _matters(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and bool((on_host(gradient) != 0).any())
