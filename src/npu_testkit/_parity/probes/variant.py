"""The interface of a probe."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.setting import UPSTREAM, Setting
from npu_testkit._parity.probes.resizing import Dimension, find_dimensions, resize
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import Outcome, try_on_device

LARGE = 2**16  # elements

_BLOCK = 32
_TOLD_APART = 6  # with more parameters and buffers than this, they are varied together


@dataclass(frozen=True)
class Variant:
    """One more way to run a check.

    Attributes:
        description: What is special, to follow "fails only with".
        case: The inputs. Variants that follow each other with the same case share the reference's runs.
        setting: How the device runs.
        strided: The setting's layouts mean something on the CPU too, so the reference may refuse them.
        aliasing: Outputs must alias inputs as the reference's do.
        bitwise: The results must have the same bits as those of the plain run.
        first: It runs before the plain input, because a warmed-up kernel may hide the fault.
        control: It is skipped if its case fails without the setting too, since the fault then lies in the values.
        skipped: Why it cannot be tried, if the probe already knows.
    """

    description: str
    case: Case
    setting: Setting = field(default_factory=Setting)
    strided: bool = False
    aliasing: bool = True
    bitwise: bool = False
    first: bool = False
    control: bool = False
    skipped: str = ""


@dataclass(frozen=True)
class Subject:
    """What a probe works from: the plain input's reference, and the names of all the probes in use."""

    reference: Reference
    probes: Container[str]

    @property
    def case(self) -> Case:
        return self.reference.case

    @cached_property
    def dimensions(self) -> list[Dimension]:
        return find_dimensions(self.case)

    @cached_property
    def compact(self) -> tuple[Reference, Outcome] | None:
        """A large input cut along its leading dimensions, if it passes so. Rows keep their length."""
        case = self.case
        if all(tensor.numel() < 2 * LARGE for tensor in case.inputs.values()):
            return None
        for dimension in sorted(self.dimensions, key=lambda dimension: dimension.axes[0][1]):
            excess = max(case.inputs[name].numel() for name, _ in dimension.axes) // LARGE
            blocks, tail = divmod(dimension.size, _BLOCK)
            if excess > 1 and blocks > 1:
                case = resize(case, {dimension: max(blocks // excess, 1) * _BLOCK + tail})
        if case is not self.case:
            with contextlib.suppress(Exception):  # the whole input serves as well
                reference = Reference(case)
                if (outcome := try_on_device(reference, Setting())).passed:
                    return reference, outcome
        return None

    @property
    def cheap_case(self) -> Case:
        """The case for variants whose fault does not depend on how large the input is."""
        return self.compact[0].case if self.compact else self.case

    @cached_property
    def arguments(self) -> list[str]:
        """The arguments whose values can be varied."""
        return [name for name in self._variable if name.startswith("argument")]

    @cached_property
    def targets(self) -> dict[str, list[str]]:
        """What is laid out differently, one at a time: each tensor, and the upstream gradient."""
        targets = {name: [name] for name in self._variable}
        state = [name for name in self._variable if name not in self.arguments]
        if len(state) > _TOLD_APART:
            targets = {**{name: [name] for name in self.arguments}, "every parameter and buffer": state}
        return {**targets, UPSTREAM: [UPSTREAM]} if self.reference.best.upstream else targets

    def shapes(self, names: list[str]) -> dict[str, list[tuple[int, ...]]]:
        """Return the shapes that each name stands for: the upstream gradient has one for each output."""
        upstream = [tuple(gradient.shape) for gradient in self.reference.upstream.values()]
        return {name: upstream if name == UPSTREAM else [tuple(self.case.inputs[name].shape)] for name in names}

    def fitting(self, names: list[str], fits: Callable[[tuple[int, ...]], bool]) -> list[str]:
        return [name for name, shapes in self.shapes(names).items() if any(map(fits, shapes))]

    @cached_property
    def _variable(self) -> list[str]:
        inputs, resident = self.case.inputs, self.case.subject.resident
        return [name for name, tensor in inputs.items() if name not in resident and is_dense(tensor) and tensor.numel()]


Probe = Callable[[Subject], Iterator[Variant]]
