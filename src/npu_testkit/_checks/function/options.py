"""The options that `assert_parity` and the decorators share."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npu_testkit._base import settings
from npu_testkit._checks.function.input_functions import InputFunction
from npu_testkit._compare.api import choose_standard
from npu_testkit._execution.case import Rules
from npu_testkit._execution.port import port_factory
from npu_testkit._execution.setting import Context
from npu_testkit._probes.roles import read_roles
from npu_testkit._probes.selection import Selection, select
from npu_testkit._verdict.allowances import choose_allowances


@dataclass(frozen=True)
class Options:
    """What a user chose. `entry_point` is how the check was asked for, as the line that reruns a case must spell it."""

    entry_point: str
    name: str
    seed: int
    rules: Rules
    selection: Selection
    inputs: InputFunction | None
    roles: Mapping[str | int, str]
    port: Context
    gradients: bool
    allow_cpu_fallback: bool
    msg: str | None


def read_options(entry_point: str, fn: object, given: Mapping[str, Any]) -> Options:
    """Check the keywords of an entry point, and fill in the project's defaults as they are now."""
    seed, gradients = given["seed"], given.get("gradients", True)
    if seed is not None and (not isinstance(seed, int) or isinstance(seed, bool)):
        raise TypeError(f"seed must be a whole number, not {seed!r}")
    if not isinstance(gradients, bool) or not isinstance(given["allow_cpu_fallback"], bool):
        raise TypeError("gradients and allow_cpu_fallback must be True or False")
    seed = settings.seed() if seed is None else seed
    roles = read_roles(given["roles"])
    entry_point += "".join(f"{key}={key}, " for key in ("standard", "inputs", "port") if given[key] is not None)
    entry_point += f"roles={roles}, " * bool(roles) + "gradients=False, " * (not gradients)
    return Options(
        entry_point,
        name_of(fn),
        seed,
        Rules(choose_standard(given["standard"]), choose_allowances(given["allowances"])),
        select(given["probes"], given["skip_probes"], given["may_refuse"]),
        None if given["inputs"] is None else InputFunction(given["inputs"], seed),
        roles,
        port_factory(given["port"]),
        gradients,
        given["allow_cpu_fallback"],
        given["msg"],
    )


def name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    if name := getattr(function, "_qualname", None):  # a custom operator
        return str(name)
    return str(getattr(function, "__name__", type(function).__name__))
