"""What is known about one result, as frozen data, and what `decide` makes of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch

from npu_testkit._base.walker import map_leaves
from npu_testkit._compare.result import Weakness
from npu_testkit._compare.scale import lower_quantile
from npu_testkit._execution.bits import on_host, same_bits
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import measures
from npu_testkit._verdict.thresholds import FEWEST, SAMPLED, UPDATE

PROOFS = ("ties", "flipped_steps", "subgradients")
"""The allowances that show another result to be as right as the truth."""

ALLOWANCES = ("same_as_cpu", "hf32", "conditioning", "operator_rounding", *PROOFS)


def choose_allowances(given: object) -> frozenset[str] | None:
    """Return the names that a user's `allowances=` stands for; None for all."""
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'allowances must be "all" or a list of names, not {given!r}')
    if unknown := [name for name in names if name not in ("all", *ALLOWANCES)]:
        raise ValueError(f"there is no allowance {unknown[0]!r}; valid names are all, {', '.join(ALLOWANCES)}")
    return None if "all" in names else frozenset(map(str, names))


@dataclass(frozen=True, eq=False)
class Value:
    """One result of the device, with what it is held against. All are CPU tensors of one shape.

    Attributes:
        label: What messages call it.
        truth: The reference's result in higher precision. None lets the judge compute it, if it needs it.
        cpu: The reference's result at the device's dtype, if that is at hand.
        before: For an update, in place or returned, the values that it started from.
        is_gradient: A backward pass computed it.
        group: The same for the gradients of one call, among which tied inputs share theirs.
        undefined: Tells, from the reference's values and the device's, which have no single right answer.
        mask: Further elements that have none.
        is_cpus_own: A test chose the dtypes itself, so `cpu` is the reference that it states.
        usual: If this input has made the truth smaller than the terms that cancel in it, their size.
    """

    label: str
    actual: torch.Tensor
    truth: torch.Tensor | None
    cpu: torch.Tensor | None = None
    before: torch.Tensor | None = None
    is_gradient: bool = False
    group: Hashable = None
    undefined: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    mask: torch.Tensor | None = None
    is_cpus_own: bool = False
    usual: float = 0.0

    @cached_property
    def has_cpus_bits(self) -> bool:
        return self.cpu is not None and (self.cpu is self.actual or same_bits(self.cpu, self.actual))

    def against(self, expected: torch.Tensor | None) -> torch.Tensor:
        """Return a reference's result in a dtype that holds the device's, with what is undefined filled in."""
        assert expected is not None
        actual = self.actual
        if actual.dtype != expected.dtype and measures.is_inexact(actual) == measures.is_inexact(expected):
            widest = torch.complex128 if expected.is_complex() else torch.float64
            if expected.itemsize <= actual.itemsize or not measures.is_inexact(actual):
                expected = expected.to(widest if measures.is_inexact(actual) else actual.dtype)
        if self.undefined and actual.shape == expected.shape and expected.is_floating_point():
            expected = torch.where(self.undefined(expected, actual), actual.to(expected.dtype), expected)
        if self.mask is not None and actual.shape == expected.shape:
            expected = torch.where(self.mask, actual.to(expected.dtype), expected)
        return expected


def updated_input(result: torch.Tensor, inputs: Iterable[torch.Tensor]) -> torch.Tensor | None:
    """Return the input that a result is a small update of, as an optimizer's new parameters are of the old ones."""
    alike = (each for each in inputs if is_dense(each) and each.is_floating_point() and each.shape == result.shape)
    for given in alike if result.is_floating_point() and result.numel() >= FEWEST else ():
        new, old = (sample(each.detach(), 256).cpu().double().numpy() for each in (result, given))
        with np.errstate(all="ignore"):
            changes, sizes = (np.where(np.isfinite(each), np.abs(each), 0) for each in (new - old, old))
            if 2 * np.count_nonzero(changes) > len(new) and changes.mean() < UPDATE * lower_quantile(sizes, 1 / 2):
                return on_host(given)
    return None


class Noise(NamedTuple):
    """How the truth moved in runs that erred as rounding may, each as `measures.real` gives it.

    Attributes:
        dtype: The coarsest in which the device computes.
        inputs: With each input moved by one rounding. That does not depend on how the reference is written.
        tables: With the constants that the reference computes, such as rotary angles, rounded as in fp32.
        operators: With the result of each of the reference's operators rounded.
    """

    dtype: torch.dtype
    inputs: tuple[torch.Tensor, ...] = ()
    tables: tuple[torch.Tensor, ...] = ()
    operators: tuple[torch.Tensor, ...] = ()


class InFp32(NamedTuple):
    """What a 16-bit kernel does when it is given fp32, where rounding hides nothing.

    Attributes:
        result: From the same values.
        nearby_errors: Its errors from slightly other values, where a rounding does not repeat. Without them, all do.
    """

    result: torch.Tensor
    nearby_errors: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that `decide` looks at. The truth of `value` follows the device's ties and steps, where those are proved.

    Attributes:
        steered_by: The proof that last moved that truth.
        unflipped: The truth before it followed any step, if it has.
        shortened: The CPU's result with the operands of its products shortened as the device shortens them.
        flips: The least and the most that steps on their edge add to each element.
        subgradient: What to add to the truth to get another gradient that is as true.
        noise: None at the first look. It has no runs if the reference cannot be run again.
        same_code: The device and the CPU run the same function.
        overflow: The operator in which the truth itself overflows fp16.
        is_sample: It holds some slices of the value, so only what is true of a tensor as a whole carries over.
    """

    value: Value
    steered_by: str | None = None
    unflipped: torch.Tensor | None = None
    shortened: torch.Tensor | None = None
    flips: tuple[torch.Tensor, torch.Tensor] | None = None
    subgradient: torch.Tensor | None = None
    noise: Noise | None = None
    in_fp32: InFp32 | None = None
    same_code: bool = False
    overflow: str = ""
    is_sample: bool = False

    @property
    def cpu_runs(self) -> Mapping[str, torch.Tensor]:
        """The results of the CPU at the device's precision, by the allowance that each stands for."""
        runs = {"same_as_cpu": self.value.cpu, "hf32": self.shortened}
        return {name: run for name, run in runs.items() if run is not None and run.shape == self.value.actual.shape}

    def sample(self) -> Evidence | None:
        """Return the evidence on evenly spaced slices of a large value, and on the heaviest, which set its scales."""
        value, shape = self.value, self.value.actual.shape
        step = shape.numel() // SAMPLED
        if step < 8 or value.truth is None or value.undefined or value.mask is not None:
            return None
        axis = shape.index(max(shape))
        spaced = torch.arange(0, shape[axis], step | 1, device="cpu")
        weights = torch.linalg.vector_norm(value.truth[None], dim=[n for n in range(len(shape) + 1) if n != axis + 1])
        kept = torch.cat([spaced, weights.topk(len(spaced) // 16).indices]).unique()

        def thin(_: str, leaf: object) -> object:
            return leaf.index_select(axis, kept) if isinstance(leaf, torch.Tensor) and leaf.shape == shape else leaf

        return cast(Evidence, map_leaves(thin, replace(self, value=replace(value, group=None), is_sample=True)))


@dataclass(frozen=True)
class Verdict:
    """What `decide` says.

    Attributes:
        allowance: What passed a value that misses its standard.
        problem: What is wrong, where the standard itself does not tell.
        excess: The error as a multiple of what rounding explains; 0 if that is unknown.
        pattern: `ILL_CONDITIONED` or `CPU_IS_WRONG`, for a gross error that need not be the kernel's doing.
        is_of_sample: `Evidence.sample` was enough to fail it.
    """

    passed: bool
    allowance: str | None = None
    problem: str = ""
    excess: float = 0.0
    pattern: str | None = None
    weaknesses: tuple[Weakness, ...] = ()
    is_of_sample: bool = False


ILL_CONDITIONED = "ill_conditioned"
"""The error is gross, but no larger than one rounding of the inputs would cause."""

CPU_IS_WRONG = "cpu_is_wrong"
"""The device matches the CPU at the same dtype, and both are grossly wrong."""
