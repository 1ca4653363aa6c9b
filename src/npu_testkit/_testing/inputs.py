"""Random inputs, as a pair of equal tensors on the CPU and on the device."""

from __future__ import annotations

import math
import operator
import warnings
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, SupportsFloat

import numpy as np
import numpy.typing as npt
import torch

from npu_testkit._device.formats import cast_or_warn
from npu_testkit._device.selection import backend
from npu_testkit._layout.blocking import fits
from npu_testkit._layout.ids import BASE_OF, PLAIN, Format, as_format

DeviceLike = torch.device | str | int | None
Floats = npt.NDArray[np.float64]

_NICKNAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_NUMPY_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()}


def create_common_tensor(
    item: Sequence[Any], minValue: SupportsFloat, maxValue: SupportsFloat, device: DeviceLike = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw a random tensor, and return it twice: on the CPU and on the device. The two share no memory.

    The values are one `numpy.random.uniform` draw from numpy's global stream, as in `torch_npu.testing`. A range that
    gives a useless input, or a format that the device does not apply, raises a UserWarning.

    Args:
        item: `[dtype, format, shape]`; further fields are ignored. The dtype is numpy's, torch's or a name. The format
            is a Format, its id or its name, and -1 leaves the device's default. The shape is a sequence or one int.
        minValue: The lower bound.
        maxValue: The upper bound. For an integer dtype, the draws are rounded towards zero.
        device: Where the second tensor goes. The default is the device under test.

    Raises:
        TypeError, ValueError: A field or a bound is not valid. The message names it.
    """
    dtype, layout, shape = _parse_item(item)
    low, high = _parse_bound(minValue, "minValue"), _parse_bound(maxValue, "maxValue")
    target = resolve_device(device)
    cpu = _convert(np.asarray(np.random.uniform(low, high, shape)), dtype, low, high)
    if cpu.numel() and (flaw := _range_flaw(dtype, low, high)):
        warnings.warn(f"create_common_tensor: {dtype} in ({minValue}, {maxValue}) {flaw}", stacklevel=2)
    return cpu, place(cpu, layout, target)


def resolve_device(device: DeviceLike) -> torch.device:
    """Return the device that the caller named. The device under test starts first, or torch would not know "npu"."""
    if str(device) == "cpu":
        return torch.device("cpu")
    default = backend().device
    if device is None:
        return default
    try:
        return torch.device(default.type, device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}: {error}") from None


def place(cpu: torch.Tensor, format: Format, device: torch.device) -> torch.Tensor:
    """Copy a tensor to a device, in a format. Warnings point at the caller's caller."""
    copy = cpu.to(device, copy=True)
    if format == Format.UNDEFINED:
        return copy
    if device.type == "cpu" or device.type != backend().device.type:
        if format not in PLAIN:
            message = f"format {format} did not take effect: Ascend formats are not applicable on {device}"
            warnings.warn(message, stacklevel=3)
        return copy
    try:
        return cast_or_warn(copy, format, stacklevel=4)
    except RuntimeError as error:
        if fits(cpu.dim(), format):
            raise
        raise ValueError(f"the format {format} does not fit the shape {list(cpu.shape)}: {error}") from error


def parse_dtype(value: object, field: str) -> torch.dtype:
    """Return the torch dtype for a torch or numpy dtype, a Python type or a name."""
    dtype = value if isinstance(value, torch.dtype) else _look_up_dtype(value)
    if dtype is None:
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{field} is {value!r}; use a numeric dtype of numpy or torch, or a name such as 'bfloat16'")
    if dtype not in NUMPY_DTYPES and (not (dtype.is_floating_point or dtype.is_complex) or "_x2" in str(dtype)):
        raise ValueError(f"{field} is {dtype}, whose elements are not plain numbers that could be drawn")
    return dtype


def _look_up_dtype(value: Any) -> torch.dtype | None:
    if not isinstance(value, str | type | np.dtype):
        return None
    try:
        name = np.dtype(value).name  # numpy first: its "float" and "int" are wider than torch's
    except (TypeError, ValueError, SyntaxError):
        name = str(value).strip().lower().removeprefix("torch.")
    found = vars(torch).get(_NICKNAMES.get(name, name))
    return found if isinstance(found, torch.dtype) else None


def parse_format(value: Any, field: str) -> Format:
    try:
        layout = as_format(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{field}: {error}") from None
    if layout not in BASE_OF and layout != Format.UNDEFINED:
        raise ValueError(f"{field} is {layout} ({layout:d}), in which torch_npu stores no tensor")
    return layout


def parse_shape(value: Any, field: str) -> tuple[int, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) != 0
    try:
        shape = tuple(operator.index(size) for size in (value if several else [value]))
    except TypeError:
        raise TypeError(f"{field} is {value!r}; use an int or a sequence of ints") from None
    if any(size < 0 for size in shape):
        raise ValueError(f"{field} is {value!r}, which has a negative size")
    return shape


def _parse_item(item: Any) -> tuple[torch.dtype, Format, tuple[int, ...]]:
    if isinstance(item, str | bytes) or not isinstance(item, Sequence | np.ndarray):
        raise TypeError(f"item must be [dtype, format, shape], not {type(item).__name__} {item!r}")
    if len(item) < 3:
        missing = ", ".join(("dtype", "format", "shape")[len(item) :])
        raise ValueError(f"item must be [dtype, format, shape], but {item!r} has no {missing}")
    return (
        parse_dtype(item[0], "the dtype, item[0],"),
        parse_format(item[1], "the format, item[1],"),
        parse_shape(item[2], "the shape, item[2],"),
    )


def _parse_bound(value: Any, name: str) -> float:
    if not isinstance(value, SupportsFloat) or isinstance(value, str) or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be a real number, not {type(value).__name__} {value!r}")
    if not np.isfinite(bound := float(value)):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return bound


def _convert(draw: Floats, dtype: torch.dtype, low: float, high: float) -> torch.Tensor:
    values: npt.NDArray[Any] = draw
    if dtype == torch.bool:
        if low <= 0 <= high and low != high:  # a plain cast would give True throughout
            values = draw >= (low + high) / 2
    elif dtype.is_complex:
        if low != high:  # from a stream of its own, so that later inputs stay as they were
            generator = np.random.RandomState(zlib.crc32(draw.tobytes()))
            values = draw + 1j * generator.uniform(low, high, draw.shape)
    elif not dtype.is_floating_point and _rounds_down(low, high):
        values = np.floor(draw)
    return from_values(values, dtype)


def from_values(values: npt.ArrayLike, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in NUMPY_DTYPES:
        return torch.from_numpy(np.asarray(values)).to(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return torch.from_numpy(np.asarray(values).astype(NUMPY_DTYPES[dtype]))


def _rounds_down(low: float, high: float) -> bool:
    """Tell whether truncating would give zeros half the time or more, where rounding down gives varied integers.

    Every other range is truncated, so that stored results which depend on its draw stay right.
    """
    return low <= -1 and high - low > 1 and 2 * (min(high, 1) + 1) >= high - low


def _range_flaw(dtype: torch.dtype, low: float, high: float) -> str | None:
    if low > high:
        return "has minValue above maxValue"
    if dtype == torch.bool:
        return None if low <= 0 <= high or low == high else "is True throughout; use (0, 1) for both values"
    if dtype.is_floating_point or dtype.is_complex:
        largest = torch.finfo(dtype).max
        return f"overflows beyond {largest:g}" if max(-low, high) > largest else None
    limits = torch.iinfo(dtype)
    if low <= limits.min - 1 or high > limits.max + 1 or low >= limits.max + 1:
        return f"wraps around, since the dtype holds {limits.min} to {limits.max}"
    first, last = int(np.nextafter(low, high)), int(np.nextafter(high, low))
    if low != high and first == last and not _rounds_down(low, high):
        return f"is {first} throughout, since maxValue itself is never drawn"
    return None
