"""The limits that follow from torch_npu's own list of kernels. checks/card_tables.py writes the data file."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import state
from npu_testkit._sim.limits.kinds import Condition, Limit, dtype_name, no_kernel_for

FILE = Path(__file__).with_name("wheel.json")
REFUSED, FALLS_BACK = "refused", "host"


@functools.cache
def _facts() -> dict[str, Any]:
    tables = json.loads(FILE.read_text(encoding="utf-8"))
    return {key: frozenset(table) if isinstance(table, list) else table for key, table in tables.items()}


def _source(part: str = "kernel list in") -> str:
    return f"the {part} {', '.join(_facts()['wheel'])}"


def lists(table: Literal["allocating", "composed", "no_host_numbers"], overload: str) -> bool:
    """The tables hold the overloads whose results torch_npu's own kernel allocates, those that torch builds from other
    operators, and those that refuse a 0-dim tensor on the CPU."""
    return overload in _facts()[table]


@functools.cache
def _outcomes(overload: str, jit: bool) -> dict[torch.dtype, str]:
    entries = _facts()["by_dtype_under_jit" if jit else "by_dtype"].get(overload, "").split()
    return {getattr(torch, dtype): outcome for dtype, outcome in (entry.split("=") for entry in entries)}


@functools.cache
def result_dtypes(overload: str, jit: bool) -> dict[torch.dtype, torch.dtype]:
    """Return the dtype of the result for each dtype of the operands, where it is not the CPU's."""
    outcomes = _outcomes(overload, jit).items()
    return {dtype: getattr(torch, outcome) for dtype, outcome in outcomes if outcome not in (REFUSED, FALLS_BACK)}


def by_dtype(overload: str, *, jit: bool = False) -> dict[torch.dtype, Limit]:
    """Return what the host code was seen to do in some dtypes."""
    source, when, limits = _source("host code of"), " under jit_compile" * jit, {}
    for dtype, outcome in _outcomes(overload, jit).items():
        if outcome == REFUSED:
            limit = no_kernel_for(dtype, source, raises=True)
        elif outcome == FALLS_BACK:
            limit = Limit(f"no kernel for {dtype_name(dtype)}", source, "keep it out of the hot path", falls_back=True)
        else:
            text = f"the result for {dtype_name(dtype)} is {outcome}, unlike torch's"
            limit = Limit(text, source, "convert the operand first", deviates=True)
        limits[dtype] = dataclasses.replace(limit, text=limit.text + when)
    return limits


def under_jit(overload: str) -> Iterator[Condition]:
    """Yield the same for the older kernels."""
    for dtype, limit in by_dtype(overload, jit=True).items():
        yield Condition(overload, limit, functools.partial(_is_compiled_in, dtype), on_internal_format=True)


def _is_compiled_in(dtype: torch.dtype, call: Mapping[str, Any]) -> bool:
    dtypes = {tensor.dtype for tensor in tensors_in(*call.values())}
    return state.switches.jit_compile and dtypes == {dtype} and not call.get("dtype")


def fall_back(overload: str) -> Limit | None:
    """Return the limit of an overload such as "aten::fmax.out" for which no chip has a kernel."""
    if overload not in _facts()["no_kernel"]:
        return None
    advice = "keep it out of the hot path, or build it from operators that have kernels"
    return Limit("torch_npu has no kernel for it", _source(), advice, falls_back=True)


def missing_kernel(overload: str, aclnn_only: bool) -> Limit | None:
    """Return the limit of an overload that has only a kernel of the older kind, on a chip that runs only the newer."""
    if not aclnn_only or overload not in _facts()["aclop_only"]:
        return None
    return Limit("it has no aclnn kernel, and this chip runs no other kind", _source(), "use torch's own operators")


def internal_format(overload: str, aclnn_only: bool) -> Limit | None:
    """Return the limit of an overload that refuses tensors in an internal format."""
    if overload not in _facts()["base_formats_only"] and not (aclnn_only and overload in _facts()["formats_by_aclop"]):
        return None
    advice = "convert the tensor first, with torch_npu.npu_format_cast(tensor, torch_npu.Format.ND)"
    return Limit("it does not support internal formats", _source(), advice)
