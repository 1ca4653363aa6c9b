"""What checks change in Triton launches, and learn from them. Free of Triton."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch


class KernelFaultError(RuntimeError):
    """A kernel did what a card does not check, such as a store outside a tensor. It is never a clean refusal."""


class GridError(RuntimeError):
    """A launch has more programs than a card runs."""


@dataclass
class Launches:
    """What the launches in one `watch` block had.

    Attributes:
        kernels: Their names.
        undefined: The lines at which lanes were left undefined, as by a load with a mask and no `other`.
        blocks: The constants that may be the length of a block.
        programs: The most programs in one grid.
        configurations: The most autotune configurations of one kernel that differ in more than launch options.
        faults: Errors that a card does not raise, so that no handler of the user's would run there.
    """

    kernels: set[str] = field(default_factory=set)
    undefined: set[str] = field(default_factory=set)
    blocks: set[int] = field(default_factory=set)
    programs: int = 0
    configurations: int = 0
    faults: list[Exception] = field(default_factory=list)


class _Switches(threading.local):
    """How this thread's launches run.

    Attributes:
        poison: Gives the value of undefined lanes, in place of zero. `poisoned_line` limits it to one line.
        reverse: Programs, and the lanes of an atomic operation, run from the last to the first.
        configuration: The one that a tuner has chosen, or "tune" for a first call. None leaves it to the tuner's cache.
        dry: Set in a dry run. One that checks only the "grid" neither compiles nor works out offsets.
    """

    poison: Callable[[torch.dtype], float] | None = None
    poisoned_line = ""
    reverse = False
    configuration: int | Literal["tune"] | None = None
    dry: Literal["all", "grid"] | None = None
    watchers: tuple[Launches, ...] = ()


current = _Switches()


@contextlib.contextmanager
def switched(**values: object) -> Iterator[None]:
    before = {name: getattr(current, name) for name in values}
    vars(current).update(values)
    try:
        yield
    finally:
        vars(current).update(before)


@contextlib.contextmanager
def watch() -> Iterator[Launches]:
    with switched(watchers=(*current.watchers, seen := Launches())):
        yield seen


def noted(fault: Exception) -> Exception:
    for seen in current.watchers:
        seen.faults.append(fault)
    return fault
