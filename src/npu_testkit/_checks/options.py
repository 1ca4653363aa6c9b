"""The options that every check has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base import settings
from npu_testkit._compare.api import choose_standard
from npu_testkit._execution.case import Rules
from npu_testkit._execution.port import port_factory
from npu_testkit._execution.setting import Context
from npu_testkit._verdict.evidence import choose_allowances

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Options:
    rules: Rules
    seed: int
    port: Context
    gradients: bool
    allow_cpu_fallback: bool


def read_options(given: Mapping[str, Any]) -> Options:
    """Check the keywords of an entry point, and fill in the project's defaults as they are now."""
    flags = {"gradients": given.get("gradients", True), "allow_cpu_fallback": given["allow_cpu_fallback"]}
    check_flags(**flags)
    rules = Rules(choose_standard(given["standard"]), choose_allowances(given["allowances"]))
    return Options(rules, read_seed(given["seed"]), port_factory(given.get("port")), **flags)


def read_seed(seed: object) -> int:
    if seed is not None and (not isinstance(seed, int) or isinstance(seed, bool)):
        raise TypeError(f"seed must be a whole number, not {seed!r}")
    return settings.seed() if seed is None else seed


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")


def read_arguments(args: object, kwargs: object) -> Arguments:
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of positional arguments, not {type(args).__name__}")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise TypeError(f"kwargs must be a dict from names to values, not {type(kwargs).__name__}")
    return tuple(args), dict(kwargs or {})
