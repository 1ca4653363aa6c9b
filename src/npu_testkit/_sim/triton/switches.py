"""What the probes change in Triton launches, and learn from them. Free of Triton."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch


class KernelFaultError(RuntimeError):
    """A kernel did what a card does not check, such as a store outside a tensor. It is never a clean refusal."""


@dataclass
class Launches:
    """What the launches in one `watch` block had. The defaults mean that no variant is worth a run.

    Attributes:
        undefined_lanes: A load left masked-off lanes without `other`, or a slice went past the end of its block.
        programs: The most programs in one grid.
        configurations: The most autotune configurations of one kernel.
    """

    undefined_lanes: bool = False
    programs: int = 0
    configurations: int = 0


@dataclass
class _Switches:
    poison: Callable[[torch.dtype], float] | None = None
    reverse: bool = False
    configuration: int = 0


current = _Switches()
watchers: list[Launches] = []


@contextlib.contextmanager
def watch() -> Iterator[Launches]:
    watchers.append(Launches())
    try:
        yield watchers[-1]
    finally:
        watchers.pop()


def record(*, undefined_lanes: bool = False, programs: int = 0, configurations: int = 0) -> None:
    for seen in watchers:
        seen.undefined_lanes |= undefined_lanes
        seen.programs = max(seen.programs, programs)
        seen.configurations = max(seen.configurations, configurations)


def poisoned_lanes(value_for: Callable[[torch.dtype], float]) -> AbstractContextManager[None]:
    """Fill undefined lanes with `value_for(dtype)` in place of zero."""
    return _switched("poison", value_for)


def reversed_programs() -> AbstractContextManager[None]:
    """Run each grid from its last program to its first, which changes the order of every pair."""
    return _switched("reverse", True)


def configuration(index: int) -> AbstractContextManager[None]:
    """Run each autotuned kernel with this configuration, counted from 0 and modulo the number that it has."""
    return _switched("configuration", index)


@contextlib.contextmanager
def _switched(name: str, value: object) -> Iterator[None]:
    before = getattr(current, name)
    setattr(current, name, value)
    try:
        yield
    finally:
        setattr(current, name, before)
