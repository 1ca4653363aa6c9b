"""The limits and known defects of Triton launches that need no compiler to be seen."""

from __future__ import annotations

from npu_testkit._sim import state
from npu_testkit._sim.limits import reporting
from npu_testkit._sim.limits.kinds import FIRST_GENERATION, TRITON_MANUAL, Condition, Limit, applies, breaks

LAUNCH = "triton.launch"


def _lacks(operators: str, dtypes: str) -> Condition:
    limit = Limit(f"it takes no {', '.join(dtypes.split())}", TRITON_MANUAL, "use a 32-bit type")
    return Condition(operators, limit, lambda call: call["dtype"] in dtypes.split(), chips=("910B", "910_93"))


_CONDITIONS = (
    Condition(
        LAUNCH,
        Limit("Huawei's Triton lists no such chip as supported", TRITON_MANUAL, "use torch's operators on this chip"),
        lambda call: True,
        chips=FIRST_GENERATION,
    ),
    Condition(
        LAUNCH,
        Limit(
            "a grid without programs is refused, or by later releases skipped with a printed warning",
            "github.com/sgl-project/sglang/pull/30628, and github.com/triton-lang/triton-ascend/pull/1221",
            "return before the launch if the input is empty",
            deviates=True,
        ),
        lambda call: not call["programs"],
    ),
    Condition(
        LAUNCH,
        Limit(
            "an argument is on another card than the current one, on which the kernel runs",
            "triton-ascend's launcher, which takes the current card's stream",
            "launch inside `with torch.npu.device(tensor.device):`",
        ),
        lambda call: call["other_cards"],
    ),
    Condition(
        "tl.atomic_add",
        Limit(
            "lanes that share an address get back wrong values, though the sum is right",
            "github.com/flagos-ai/FlagTree/issues/1083 (910B4, CANN 8.5.0, Triton 3.2.0)",
            "add the block's total once, and give each lane its place with tl.cumsum",
            deviates=True,
        ),
        lambda call: call["returns_for_shared_cells"],
    ),
    _lacks("tl.atomic_add", "int64 uint64 fp64"),
    _lacks("tl.atomic_max tl.atomic_min", "int64 uint8 uint16 uint32 uint64 fp64"),
    _lacks("tl.atomic_cas", "int8 uint8 bf16 fp64"),
    _lacks("tl.atomic_xchg", "bf16 fp64"),
)


def check(operator: str, **call: object) -> None:
    for condition in _CONDITIONS:
        if applies(condition, operator, state.chip.family.label) and breaks(condition, call):
            reporting.report(operator, condition.limit, state.chip.name)
