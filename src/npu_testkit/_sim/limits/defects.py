"""The one table of calls that a card takes, and for which it is known to give something else than torch specifies.

The simulator warns of each. Where a check fails on a call that fits one, on a card, the failure names it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from npu_testkit._sim.limits.kinds import A2_A3, FIRST_GENERATION, Condition, Limit, applies, breaks

_COMPATIBLE = "set TORCH_NPU_USE_COMPATIBLE_IMPL=1"
_LARGEST_SHRINKING = 50  # the report is of 480; CANN's pages give 50 as the limit of its other resizing kernels


def _defect(text: str, source: str, version: str, way_round: str) -> Limit:
    return Limit(text, f"{source} ({version})", way_round, deviates=True)


def _is_compatible() -> bool:
    switch = getattr(getattr(torch, "npu", None), "are_compatible_impl_enabled", None)  # older releases lack it
    return bool(switch and switch())


def _has_weights_for_each_sample(call: Mapping[str, Any]) -> bool:
    size = math.prod(call["normalized_shape"])
    return any(call.get(name) is not None and call[name].numel() > size for name in ("weight", "bias"))


_first_expert_counts: list[int] = []


def _has_another_default_range(call: Mapping[str, Any]) -> bool:
    if call["active_expert_range"]:
        return False
    _first_expert_counts[:] = _first_expert_counts or [call["expert_num"]]
    return bool(call["expert_num"] != _first_expert_counts[0])


WARNED_OF = (
    Condition(
        "gelu",
        _defect(
            "it ignores `approximate` and computes the tanh form, which is up to 4.7e-4 off",
            "op-plugin's source, and its page for npu_gelu",
            "torch_npu 2.13.0",
            f'{_COMPATIBLE}, or ask for approximate="tanh"',
        ),
        lambda call: call.get("approximate", "none") == "none" and not _is_compatible(),
        chips=A2_A3 + FIRST_GENERATION,
    ),
    Condition(
        "upsample_linear1d",
        _defect(
            "shrinking by a large factor stops the card with a fault of the vector core",
            "github.com/Ascend/pytorch/issues/150",
            "910B4, CANN 9.0.0, torch_npu 2.9.0",
            "pick the two neighbours with index_select, and mix them",
        ),
        lambda call: call["self"].shape[-1] > _LARGEST_SHRINKING * call["output_size"][0],
        chips=A2_A3,
    ),
    Condition(
        "npu_layer_norm_eval",
        _defect(
            "it applies the first sample's weight and bias to every sample",
            "github.com/vllm-project/vllm-omni/pull/1537",
            "no version given",
            "normalize with ones and zeros, then scale and shift",
        ),
        _has_weights_for_each_sample,
    ),
    Condition(
        "npu_moe_init_routing_v2",
        _defect(
            "without `active_expert_range`, it keeps the `expert_num` of the first such call in the process",
            "op-plugin's source",
            "torch_npu 2.13.0",
            "pass active_expert_range=[0, expert_num]",
        ),
        _has_another_default_range,
    ),
    Condition(
        "npu_rotary_mul",
        _defect(
            "its backward pass ignores `rotate`, and goes by `rotary_mode`",
            "op-plugin's table of derivatives",
            "torch_npu 2.13.0",
            "use `rotate` only for inference",
        ),
        lambda call: call["rotate"] is not None and any(call[name].requires_grad for name in ("self", "r1", "r2")),
    ),
)
# Nearly every call of these is fine, since only a backward pass reads that result. The simulator gives it too.
_MODELLED = (
    Condition(
        "max_pool2d_with_indices",
        _defect(
            "its second result is an int8 mask, and holds no indices",
            "op-plugin's source",
            "torch_npu 2.13.0",
            _COMPATIBLE,
        ),
        lambda call: not _is_compatible(),
        chips=A2_A3 + FIRST_GENERATION,
    ),
)


def fitting(operator: str, call: Mapping[str, Any], chip: str) -> list[str]:
    """Word the entries that a call fits. `operator` is a bare name, and `chip` the label of a family."""
    limits = (each.limit for each in (*WARNED_OF, *_MODELLED) if applies(each, operator, chip) and breaks(each, call))
    return [f"known of {operator} on a card: {x.text}. Way round: {x.advice}. Source: {x.source}" for x in limits]
