"""What `assert_parity` and the decorators take beyond the options of every check."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npu_testkit._checks.function.input_functions import InputFunction
from npu_testkit._checks.options import Options, read_options
from npu_testkit._probes.roles import read_roles
from npu_testkit._probes.selection import Selection, select


@dataclass(frozen=True)
class FunctionOptions(Options):
    """What a user chose. `entry_point` is how the check was asked for, as the line that reruns a case must spell it."""

    entry_point: str
    name: str
    selection: Selection
    inputs: InputFunction | None
    roles: Mapping[str | int, str]
    msg: str | None


def read_function_options(entry_point: str, fn: object, given: Mapping[str, Any]) -> FunctionOptions:
    common, roles = read_options(given), read_roles(given["roles"])
    entry_point += "".join(f"{key}={key}, " for key in ("standard", "inputs", "port") if given[key] is not None)
    entry_point += f"roles={roles}, " * bool(roles) + "gradients=False, " * (not common.gradients)
    return FunctionOptions(
        **vars(common),
        entry_point=entry_point,
        name=name_of(fn),
        selection=select(given["probes"], given["skip_probes"], given["may_refuse"]),
        inputs=None if given["inputs"] is None else InputFunction(given["inputs"], common.seed),
        roles=roles,
        msg=given["msg"],
    )


def name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    if name := getattr(function, "_qualname", None):  # a custom operator
        return str(name)
    return str(getattr(function, "__name__", type(function).__name__))
