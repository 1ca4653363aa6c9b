"""What comparing needs to know of each dtype, and decoding those that numpy lacks or is slow at."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

Values = NDArray[Any]
Kind = Literal["bool", "integer", "float", "complex"]

SERIAL_LIMIT = 32768  # above it torch uses its thread pool, which costs 50 times more on busy cores
_WORTH_TORCH = 2048  # torch widens fp16 many times faster than numpy, but costs more to call
_HALF_WORD = np.array(16, np.int32)  # numpy takes longer over a Python int than over the shift
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_STORAGE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_NUMPY_NAMES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class DType:
    """A dtype, of torch or numpy. For a complex one, the figures are those of each part."""

    name: str
    kind: Kind
    bits: int
    eps: float = 0.0
    smallest_normal: float = 0.0
    largest: float = 0.0

    @functools.cached_property
    def inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @functools.cached_property
    def mantissa_bits(self) -> int:
        return -int(np.log2(self.eps))

    @property
    def smallest_step(self) -> float:
        return self.smallest_normal * self.eps

    def holds(self, other: DType) -> bool:
        """Tell whether this float type can represent every value of another."""
        return self.kind == other.kind and self.inexact and self.eps <= other.eps and self.largest >= other.largest


FP4 = DType("float4_e2m1fn_x2", "float", 4, 0.5, 1.0, 6.0)


@functools.cache
def of_torch(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name == FP4.name:
        return FP4
    if dtype.is_floating_point or dtype.is_complex:
        info = torch.finfo(dtype)
        eps = 0.25 if name == "float8_e5m2fnuz" else info.eps  # torch reports half the real step
        kind: Kind = "complex" if dtype.is_complex else "float"
        return DType(name, kind, info.bits, eps, info.smallest_normal, info.max)
    return DType(name, "bool" if dtype == torch.bool else "integer", dtype.itemsize * 8)


@functools.cache
def of_numpy(dtype: np.dtype[Any]) -> DType | None:
    """Describe a numpy dtype, those of ml_dtypes included; None if it holds no numbers."""
    name = {"g": "float64", "G": "complex128"}.get(dtype.char, dtype.name)
    twin = getattr(torch, name, None) if name in _NUMPY_NAMES or name.startswith(("bfloat", "float8")) else None
    return of_torch(twin) if isinstance(twin, torch.dtype) else None


FLOAT32, FLOAT64, INT64 = of_torch(torch.float32), of_torch(torch.float64), of_torch(torch.int64)


@functools.cache
def storage_type(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype as which numpy sees such a tensor: itself, or an integer that holds its bits."""
    return dtype if str(dtype).removeprefix("torch.") in _NUMPY_NAMES else _STORAGE[dtype.itemsize]


def decode(stored: Values, dtype: DType) -> Values:
    """Turn a flat run of stored elements into numbers that numpy computes on quickly: floats of 32 bits or more."""
    if not dtype.inexact or dtype.bits >= 32:
        return stored
    if dtype.bits == 8:
        return _fp8_table(dtype.name).take(stored.view(np.uint8))
    if dtype.name == "bfloat16":
        bits = stored.view(np.int16).astype(np.int32)
        bits <<= _HALF_WORD
        return bits.view(np.float32)
    wide = _widen_halves(np.ascontiguousarray(stored).view(np.float16))
    return wide.view(np.complex64) if dtype.kind == "complex" else wide


def _widen_halves(halves: Values) -> Values:
    if halves.size <= _WORTH_TORCH:
        return halves.astype(np.float32)
    if not halves.flags.behaved:  # torch takes no read-only or unaligned memory
        halves = halves.copy()
    wide = np.empty(halves.size, np.float32)
    for start in range(0, halves.size, SERIAL_LIMIT):
        piece = slice(start, start + SERIAL_LIMIT)
        torch.from_numpy(wide[piece]).copy_(torch.from_numpy(halves[piece]))
    return wide


@functools.cache
def _fp8_table(name: str) -> Values:
    return torch.from_numpy(np.arange(256, dtype=np.uint8)).view(getattr(torch, name)).float().numpy()


def unpack_fp4(packed: Values) -> Values:
    """Return the two values in each byte along a new last dimension, as fp32."""
    table = np.array([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], np.float32)
    return table[np.stack([packed & 15, packed >> 4], axis=-1)]


def widen(values: Values) -> Values:
    """Return values as floats of 64 bits or more. 64-bit integers get more, so that they stay exact."""
    if values.dtype.kind == "O" or (values.dtype.kind in "iu" and values.itemsize == 8):
        return values.astype(np.longdouble)
    return values.astype(np.promote_types(values.dtype, np.float64), copy=False)


def step_at(values: Values, dtype: DType) -> Values:
    """Return the distance between neighbours in a float type, at each value's magnitude."""
    _, exponents = np.frexp(np.maximum(np.abs(values), dtype.smallest_normal))
    steps: Values = np.ldexp(dtype.eps, exponents - 1)
    return steps


def round_to(values: Values, dtype: DType) -> Values:
    """Round wide floats to the nearest value of a float type, ties to even. What overflows becomes infinite."""
    if values.dtype.kind == "c":
        rounded = np.empty_like(values)
        rounded.real, rounded.imag = round_to(values.real, dtype), round_to(values.imag, dtype)
        return rounded
    if dtype.bits >= 32:
        return values.astype(f"float{dtype.bits}").astype(values.dtype)
    steps = step_at(values, dtype)
    rounded = np.rint(values / steps) * steps
    return np.where(np.abs(rounded) > dtype.largest, np.copysign(np.inf, rounded), rounded)
