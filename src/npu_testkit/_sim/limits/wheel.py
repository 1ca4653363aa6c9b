"""The limits that follow from torch_npu's own list of kernels. checks/card_tables.py writes the data file."""

from __future__ import annotations

import functools
import json
from pathlib import Path

from npu_testkit._sim.limits.kinds import Limit

FILE = Path(__file__).with_name("wheel.json")


@functools.cache
def _facts() -> dict[str, frozenset[str]]:
    return {key: frozenset(text) for key, text in json.loads(FILE.read_text(encoding="utf-8")).items()}


def _source() -> str:
    return f"the kernel list in {', '.join(_facts()['wheel'])}"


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
