"""Sizes that come from a Triton launch: rows that outgrow its blocks, and a batch that outgrows a card's grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.setting import NotApplicableError, Placed, Setting
from npu_testkit._probes.resizing import Dimension
from npu_testkit._probes.variant import Subject
from npu_testkit._sim import unfilled
from npu_testkit._sim.triton import switches
from npu_testkit._verdict.contract import failure
from npu_testkit._verdict.trial import Outcome

_LONGEST_BLOCK = 2**16
_MOST_ELEMENTS = 2**31 - 1


class Growth:
    """Dry runs with one dimension at any size. Each axis is taken to grow in step with it.

    Raises:
        NotApplicableError: There is no input of twice the size.
    """

    def __init__(self, subject: Subject, dimension: Dimension) -> None:
        self._case, self._size = subject.case, dimension.size
        if not self._size or dimension.with_numbers:
            raise NotApplicableError("other arguments follow that size")
        twice = subject.sizing.resize(subject.case, {dimension: 2 * self._size}).inputs
        self._shapes = {
            name: (tensor.shape, twice[name].shape)
            for name, tensor in subject.case.inputs.items()
            if is_dense(tensor) and name in twice and name not in subject.case.subject.resident
        }

    def _shape(self, name: str, size: int) -> list[int]:
        return [a + (b - a) * (size - self._size) // self._size for a, b in zip(*self._shapes[name], strict=False)]

    def elements(self, size: int) -> int:
        return max((math.prod(self._shape(name, size)) for name in self._shapes), default=0)

    def launches(self, size: int) -> switches.Launches | Exception:
        placements = {name: functools.partial(_unfilled, self._shape(name, size)) for name in self._shapes}
        with optional_run(on_device=True) as errors, switches.watch() as seen:
            setting = Setting(placements=placements, context=functools.partial(unfilled.running, "grid"))
            Run(self._case, setting, on_device=True).launch_only()
        return errors[0] if errors else seen


def _unfilled(shape: Sequence[int], values: torch.Tensor, device: torch.device) -> Placed:
    with unfilled.running("grid"):
        return Placed(torch.empty(shape, dtype=values.dtype, device=device))


def past_the_blocks(subject: Subject, dimension: Dimension) -> Iterator[int]:
    """Yield one more than the longest block, and than twice that. A wrapper may let its block grow up to some limit."""
    blocks = subject.launches.blocks
    try:
        grown = Growth(subject, dimension).launches(2 * _LONGEST_BLOCK)
    except NotApplicableError:
        grown = subject.launches
    if isinstance(grown, switches.Launches) and (new := grown.blocks - blocks):
        blocks = new
    longest = max((size for size in blocks if size <= _LONGEST_BLOCK), default=0)
    yield from (longest + 1, 2 * longest + 1) if longest else ()


def outgrown_grid(subject: Subject, dimension: Dimension) -> Outcome:
    """Find the least size at which a launch has too many programs, up to inputs of 2^31 elements."""
    growth, fitting = Growth(subject, dimension), dimension.size
    size = fitting
    while growth.elements(2 * size) <= _MOST_ELEMENTS and size < _MOST_ELEMENTS:
        size *= 2
    error = growth.launches(size)
    while isinstance(error, Exception) and not isinstance(error, switches.GridError) and size > 16 * fitting:
        error = growth.launches(size := size // 16)  # the wrapper may refuse such a size by itself
    if not isinstance(error, Exception):
        return Outcome(())
    if not isinstance(error, switches.GridError):
        raise NotApplicableError(f"a dry run of it ends with {type(error).__name__}")
    while size - fitting > 1:
        if isinstance(found := growth.launches(middle := (size + fitting) // 2), switches.GridError):
            size, error = middle, found
        else:
            fitting = middle
    return Outcome((failure(("", f"from a size of {size} on, a card refuses the launch: {error}")),))
