"""The kinds of entry in the tables of limits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base.operands import HALVES

FLOATS = HALVES | {torch.float32}
DOUBLE = frozenset({torch.float64})
COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BOOL = frozenset({torch.bool})
ALL_DTYPES = frozenset(value for value in vars(torch).values() if isinstance(value, torch.dtype))
FP8 = frozenset(dtype for dtype in ALL_DTYPES if dtype.is_floating_point and dtype.itemsize == 1)

# Alone, these prove no refusal: the manual's lists are out of date in places, and CANN keeps adding casts of fp8.
MANUAL = "torch_npu's manual of PyTorch 2.13 APIs"
TRITON_MANUAL = "the manual of triton-ascend 3.2.0"
FP8_TESTS = "op-plugin's tests, which run fp8 only on the 950"

A2_A3 = ("910B", "910_93")
FIRST_GENERATION = ("910A", "310P", "310B")


@dataclass(frozen=True)
class Limit:
    """A limit in the words that a user reads.

    Attributes:
        falls_back: A card hands the call to the CPU. Otherwise it refuses the call.
        deviates: A card takes the call, and its result is not what torch specifies.
        raises: Programs may rely on the error, so it is raised even in a script that is run for its list of findings.
    """

    text: str
    source: str
    advice: str
    falls_back: bool = False
    raises: bool = False
    deviates: bool = False

    @property
    def is_refusal(self) -> bool:
        """It is known that a card refuses the call."""
        return self.raises or not (
            self.falls_back or self.deviates or self.source in (MANUAL, TRITON_MANUAL, FP8_TESTS)
        )


@dataclass(frozen=True)
class Condition:
    """A limit of some operators, and the test of whether their arguments, by name, break it.

    Attributes:
        broken_by: None if every call breaks it.
        chips: The labels of the chip families that have the limit; empty for all.
        on_internal_format: Only a call with a tensor in an internal format, or under jit_compile, can break it.
    """

    operators: str
    limit: Limit
    broken_by: Callable[[Mapping[str, Any]], object] | None = None
    chips: tuple[str, ...] = ()
    on_internal_format: bool = False


@dataclass(frozen=True)
class RefusedDtypes:
    """The dtypes in which some operators do not compute. The other fields are those of `Limit` and `Condition`."""

    operators: str
    dtypes: frozenset[torch.dtype]
    source: str
    chips: tuple[str, ...] = ()
    raises: bool = False


def applies(entry: Condition | RefusedDtypes, operator: str, chip: str) -> bool:
    return operator in entry.operators.split() and (not entry.chips or chip in entry.chips)


def breaks(condition: Condition, call: Mapping[str, Any]) -> bool:
    try:
        return bool(condition.broken_by and condition.broken_by(call))
    except (LookupError, ZeroDivisionError):  # such arguments are malformed, and the operator itself will say how
        return False


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def either(names: Iterable[object]) -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} or {last}" if others else last


def no_kernel_for(dtype: torch.dtype, source: str, *, raises: bool = False) -> Limit:
    """Word a refused dtype. The name that CANN's own error gives it is included, so that a search finds both."""
    name = dtype_name(dtype)
    cann_name = {"float64": "DOUBLE", "float32": "FLOAT"}.get(name, name.upper())
    if dtype.is_complex:
        advice = "work on the real and imaginary parts, with torch.view_as_real"
    elif dtype == torch.bfloat16:
        advice = "use float16 or float32"
    elif dtype == torch.float32:
        advice = "use float16"
    else:
        advice = "convert to float32 first, or do this step on the CPU"
    return Limit(f"not implemented for {name} (DT_{cann_name})", source, advice, raises=raises)
