"""The only ways for a value to pass once it has missed its standard, in the order in which they are tried.

Each is given the inquiry and a number of runs that it may make, and yields the keys of the values that it passes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from npu_testkit._verdict.allowances import flipped_steps, rounding, same_as_cpu, subgradients, ties, unfused
from npu_testkit._verdict.inquiry import Inquiry

ALLOWANCES: dict[str, Callable[[Inquiry, int], Iterable[Hashable]]] = {
    "same_as_cpu": same_as_cpu.as_it_is,
    "hf32": same_as_cpu.with_hf32,
    "conditioning": rounding.of_inputs,
    "operator_rounding": rounding.of_operators,
    "ties": ties.apply,
    "flipped_steps": flipped_steps.apply,
    "subgradients": subgradients.apply,
    "cancellation": rounding.of_cancelled_terms,
    "unfused": unfused.apply,
}


def choose_allowances(given: object) -> frozenset[str] | None:
    """Return the names that a user's `allowances=` stands for; None for all."""
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'allowances must be "all" or a list of names, not {given!r}')
    if unknown := [name for name in names if name not in ("all", *ALLOWANCES)]:
        raise ValueError(f"there is no allowance {unknown[0]!r}; valid names are all, {', '.join(ALLOWANCES)}")
    return None if "all" in names else frozenset(map(str, names))
