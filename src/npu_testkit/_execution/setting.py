"""The ways in which a side can be run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from npu_testkit._execution.precision import Dtypes

UPSTREAM = "the upstream gradient"

Context = Callable[[], contextlib.AbstractContextManager[Any]]
Perturbation = Callable[[torch.Tensor, torch.dtype, bool], torch.Tensor]
"""Is given a float input on the CPU, its dtype on the device, and whether it requires grad. Returns other values."""


class NotApplicableError(Exception):
    """A variant cannot be tried. The message says why."""


class Placed(NamedTuple):
    """A tensor as a probe laid it out, with a test of whether the memory around it is as it was."""

    tensor: torch.Tensor
    surroundings_intact: Callable[[], bool] = lambda: True


Placement = Callable[[torch.Tensor, torch.device], Placed]


@dataclass(frozen=True)
class Setting:
    """How a side runs.

    Attributes:
        dtypes: Conversions of the inputs.
        placements: Layouts for inputs by name, and for `UPSTREAM`.
        context: Entered around the forward pass and around the backward pass.
        start: Called just before the forward pass.
        spared: The ids of the caller's tensors that are neither perturbed nor given a gradient.
        restarts_random: Every stream starts from where the check began.
        perturb: Changes each float input and each upstream gradient.
        calls_again: The function is called on other values before its results are read.
        retains_graph: Another backward pass comes before the one that counts.
    """

    dtypes: Dtypes = field(default_factory=dict)
    placements: Mapping[str, Placement] = field(default_factory=dict)
    context: Context = contextlib.nullcontext
    start: Callable[[], None] = lambda: None
    spared: frozenset[int] = frozenset()
    restarts_random: bool = True
    perturb: Perturbation | None = None
    calls_again: bool = False
    retains_graph: bool = False
