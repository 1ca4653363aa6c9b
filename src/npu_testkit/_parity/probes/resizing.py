"""Finding which axes must change size together, and changing them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.running import NEVER_CAUGHT, Run
from npu_testkit._execution.sampling import sample
from npu_testkit._execution.setting import Setting
from npu_testkit._execution.upstream import seeded_generator
from npu_testkit._parity.probes.safety import RefuseUnsafeShapes

Axis = tuple[str, int]

_ATTEMPTS = 48  # forward passes of the reference
_DISTINCTIVE = 5  # a smaller number among the arguments is more likely an axis or a stride than a size
_SAMPLE = 4096
_FEW_LEVELS = 3


@dataclass(frozen=True)
class Dimension:
    """Axes that change together, and whether numbers among the arguments and module attributes follow them."""

    axes: tuple[Axis, ...]
    size: int
    with_numbers: bool = False

    def size_in(self, case: Case) -> int:
        name, axis = self.axes[0]
        return case.inputs[name].shape[axis]


def resize(case: Case, sizes: Mapping[Dimension, int]) -> Case:
    """Return the case with these dimensions cut short, or lengthened with values like those that it has."""
    shapes: dict[str, list[int]] = {}
    for dimension, size in sizes.items():
        for name, axis in dimension.axes:
            shapes.setdefault(name, list(case.inputs[name].shape))[axis] = size
    values = {name: _resized(on_host(case.inputs[name]), shape, case.seed, name) for name, shape in shapes.items()}
    numbers = {dimension.size: size for dimension, size in sizes.items() if dimension.with_numbers}
    return case.with_values(values, numbers={**case.numbers, **numbers})


def _resized(values: torch.Tensor, shape: list[int], seed: int, name: str) -> torch.Tensor:
    kept = tuple(slice(min(old, new)) for old, new in zip(values.shape, shape, strict=True))
    if list(values[kept].shape) == shape:
        return values[kept].clone(memory_format=torch.contiguous_format)
    generator = seeded_generator(seed, f"resize {name}")
    pool = sample(values, _SAMPLE)
    if pool.is_floating_point() and pool.double().unique().numel() > _FEW_LEVELS and pool.double().isfinite().all():
        # Between neighbours: within the input's range, and without the ties that repeating values would make.
        levels = pool.double().sort().values
        lower = torch.randint(len(levels) - 1, shape, generator=generator, device="cpu")
        share = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        grown = torch.lerp(levels[lower], levels[lower + 1], share).to(values.dtype)
    else:
        grown = pool[torch.randint(len(pool), shape, generator=generator, device="cpu")]
    grown[kept] = values[kept]
    return grown


def _ties(axis: Axis, peers: list[Axis], case: Case) -> Iterator[tuple[Axis, ...]]:
    """Yield the sets of equally long axes that may have to change with this one, the likeliest first."""
    others = [peer for peer in peers if peer != axis]

    def from_end(of: Axis) -> int:
        return case.inputs[of[0]].dim() - of[1]

    yield (axis,)
    yield axis, *(peer for peer in others if from_end(peer) == from_end(axis))
    yield axis, *(peer for peer in others if peer[1] == axis[1] or case.inputs[peer[0]].dim() == 1)
    yield from ((axis, peer) for peer in others[:6])
    yield axis, *(peer for peer in others if peer[0].startswith("argument"))
    yield axis, *others


def _accepted(case: Case) -> bool:
    try:
        # The CPU's fused attention does not check its shapes, and runs past the end of a tensor that is too short.
        with sdpa_kernel(SDPBackend.MATH):
            Run(case, Setting(context=RefuseUnsafeShapes), on_device=False).forward()
    except NEVER_CAUGHT:
        if not case.is_recorded:
            raise
        return False  # a refusal leaves no recording
    except Exception:
        return False
    return True


def find_dimensions(case: Case) -> list[Dimension]:
    """Ask the reference which axes it lets change, alone or together. An axis that it does not is fixed."""
    axes = [
        (name, axis)
        for name in case.shared
        if name not in case.subject.resident and is_dense(tensor := case.inputs[name]) and tensor.numel()
        # The later axes of a convolution's weight are its window.
        for axis in range(tensor.dim() if name.startswith("argument") else min(tensor.dim(), 2))
    ]
    sizes = {axis: case.inputs[axis[0]].shape[axis[1]] for axis in axes}
    found: list[Dimension] = []
    small, attempts = case, itertools.count()
    # The longest first: once it is cut, the other attempts are cheap.
    for axis in sorted(axes, key=lambda axis: (not axis[0].startswith("argument"), -sizes[axis])):
        taken = {taken for dimension in found for taken in dimension.axes}
        if axis in taken:
            continue
        size = sizes[axis]
        peers = [peer for peer in axes if sizes[peer] == size and peer not in taken]
        options = [Dimension(tied, size) for tied in dict.fromkeys(_ties(axis, peers, case))]
        if size >= _DISTINCTIVE:
            # A module keeps its sizes as attributes too, and its kernel may rely on them where the reference does not.
            numbered = [dataclasses.replace(option, with_numbers=True) for option in options]
            handed = [option for option in options if all(name.startswith("argument") for name, _ in option.axes)]
            options = [*handed, *(option for option in numbered if option.axes not in {each.axes for each in handed})]
            options += [option for option in (numbered[0], *numbered[1:2], numbered[-1]) if option not in options]
        for option in options:
            if next(attempts) >= _ATTEMPTS:
                return found
            trial = resize(small, {option: 32 if size != 32 and size > 8 else 16})
            if _accepted(trial):
                found.append(option)
                small = trial if size > 32 else small
                break
    return found
