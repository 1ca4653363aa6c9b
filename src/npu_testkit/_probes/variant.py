"""The interface of a probe."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Rule
from npu_testkit._execution.running import optional_run
from npu_testkit._execution.setting import UPSTREAM, Setting
from npu_testkit._probes.resizing import Sizing
from npu_testkit._probes.roles import Roles
from npu_testkit._sim.triton.switches import Launches
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import Outcome, try_on_device

LARGE = 2**16  # elements

_BLOCK = 32
_TOLD_APART = 6  # with more parameters and buffers than this, they are varied together


@dataclass(frozen=True)
class Variant:
    """One more way to run a check.

    Attributes:
        kind: Its class, from `probe_settings.CLASSES`.
        description: What is special, to follow "fails only with".
        case: The inputs. Variants that follow each other with the same case share the reference's runs.
        setting: How the device runs.
        rules: The reference runs under these, which may refuse the input.
        crossed: The class of another probe that it uses too, such as "formats: internal".
        poison: What its setting puts into fresh allocations, which then have guard bands.
        trial: Stands in for running and judging the case.
        in_format: The setting's layouts are storage formats, which the CPU lacks. A reshape may then have to copy, so
            aliasing is not held to the CPU's.
        bitwise: The results must have the same bits as those of the plain run.
        first: It runs before the plain input, because a warmed-up kernel may hide the fault.
        control: It is skipped if its case fails without the setting too, since the fault then lies in the values.
        exotic: It is skipped if one of torch's own operators refuses it.
        on_request: It runs only if `probes` names it in full.
        skipped: Why it cannot be tried, if the probe already knows.
        at_line: Limits it to one line with undefined lanes. The remarks of those that fail alone are shown.
        remark: Says more about a failure.
    """

    kind: str
    description: str
    case: Case
    setting: Setting = field(default_factory=Setting)
    rules: tuple[Rule, ...] = ()
    crossed: str = ""
    poison: float | None = None
    trial: Callable[[], Outcome] | None = None
    in_format: bool = False
    bitwise: bool = False
    first: bool = False
    control: bool = False
    exotic: bool = False
    on_request: bool = False
    skipped: str = ""
    at_line: Callable[[str], Variant] | None = None
    remark: str = ""


@dataclass
class Subject:
    """What a probe works from.

    Attributes:
        reference: That of the plain input.
        probes: The names of all the probes in use.
        launches: What the Triton kernels of the plain run had.
    """

    reference: Reference
    probes: Container[str]
    roles: Roles
    sizing: Sizing
    launches: Launches = field(default_factory=Launches)

    @property
    def case(self) -> Case:
        return self.reference.case

    @cached_property
    def compact(self) -> tuple[Reference, Outcome] | None:
        """A large input cut along its leading dimensions, if it passes so. Rows keep their length."""
        case = self.case
        if all(tensor.numel() < 2 * LARGE for tensor in case.inputs.values()):
            return None
        with optional_run(on_device=True):  # the whole input serves as well
            dimensions = (each for each in self.sizing.dimensions if each.axes)
            for dimension in sorted(dimensions, key=lambda each: each.axes[0][1]):
                excess = max(case.inputs[name].numel() for name, _ in dimension.axes) // (LARGE // 2)
                blocks, tail = divmod(dimension.size, _BLOCK)
                if excess > 1 and blocks > 1:
                    case = self.sizing.resize(case, {dimension: max(blocks // excess, 1) * _BLOCK + tail})
            if case is not self.case and (outcome := try_on_device(reference := Reference(case), Setting())).passed:
                return reference, outcome
        return None

    @property
    def cheap_case(self) -> Case:
        """The case for variants whose fault does not depend on how large the input is."""
        return self.compact[0].case if self.compact else self.case

    @cached_property
    def arguments(self) -> list[str]:
        """The arguments whose values can be varied."""
        return [name for name in self.placeable if name.startswith("argument") and name not in self.roles]

    @cached_property
    def placeable(self) -> list[str]:
        inputs, resident = self.case.inputs, self.case.subject.resident
        return [name for name, tensor in inputs.items() if name not in resident and is_dense(tensor) and tensor.numel()]

    @cached_property
    def targets(self) -> dict[str, list[str]]:
        """What is laid out differently, one at a time: each tensor but scratch, and the upstream gradient."""
        names = [name for name in self.placeable if name not in self.case.scratch]
        state = [name for name in names if not name.startswith("argument")]
        targets = {name: [name] for name in names}
        if len(state) > _TOLD_APART:
            targets = {**{name: [name] for name in names if name not in state}, "every parameter and buffer": state}
        return {**targets, UPSTREAM: [UPSTREAM]} if self.reference.best.upstream else targets

    @cached_property
    def float_lengths(self) -> list[int]:
        """The lengths of the axes into which an integer tensor may point."""
        tensors: list[torch.Tensor] = [self.case.inputs[name] for name in self.placeable]
        return [length for tensor in tensors if tensor.is_floating_point() for length in tensor.shape]

    def fitting(self, names: list[str], fits: Callable[[tuple[int, ...]], bool]) -> list[str]:
        """Return the names with a shape that fits. The upstream gradient has one for each output."""
        upstream = list(self.reference.upstream.values())
        tensors = {name: upstream if name == UPSTREAM else [self.case.inputs[name]] for name in names}
        return [name for name in names if any(fits(tuple(tensor.shape)) for tensor in tensors[name])]


Probe = Callable[[Subject], Iterator[Variant]]
