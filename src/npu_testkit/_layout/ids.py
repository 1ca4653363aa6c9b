"""Ascend's storage format ids."""

from __future__ import annotations

import enum
import operator
from typing import SupportsIndex


class Format(enum.IntEnum):
    """A storage format, with Ascend's id as its value. Plain ints and names work wherever a Format does."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec[-1:] == "d" else format(self.name, spec)


Format.__module__ = "npu_testkit"

FormatLike = SupportsIndex | str

PLAIN = frozenset({Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW})
"""Formats that only label row-major data. Ascend calls the others internal."""

NZ_BLOCK_WIDTHS = {
    Format.FRACTAL_NZ_C0_16: 16,
    Format.FRACTAL_NZ_C0_32: 32,
    Format.FRACTAL_NZ_C0_2: 2,
    Format.FRACTAL_NZ_C0_4: 4,
}

BASE_OF = {
    **{plain: plain for plain in PLAIN},
    **dict.fromkeys((Format.NC1HWC0, Format.FRACTAL_Z), Format.NCHW),
    **dict.fromkeys((Format.NDHWC, Format.NDC1HWC0, Format.FRACTAL_Z_3D), Format.NCDHW),
    **dict.fromkeys((Format.FRACTAL_NZ, *NZ_BLOCK_WIDTHS), Format.ND),
}
"""The plain format behind each format that has a storage layout."""

_BY_NAME = {**Format.__members__, "NZ": Format.FRACTAL_NZ}


def as_format(value: FormatLike) -> Format:
    """Return the Format for a member, an id or a name in any letter case."""
    if isinstance(value, str):
        found = _BY_NAME.get(value.strip().upper().removeprefix("ACL_FORMAT_"))
    elif isinstance(value, SupportsIndex) and not isinstance(value, bool):
        number = operator.index(value)
        found = next((member for member in Format if member == number), None)
    else:
        raise TypeError(f"a format is a Format, its id or its name, not {type(value).__name__} {value!r}")
    if found is None:
        known = ", ".join(f"{member.name} ({member.value})" for member in sorted(BASE_OF))
        raise ValueError(f"unknown format {value!r}; valid formats are {known}")
    return found
