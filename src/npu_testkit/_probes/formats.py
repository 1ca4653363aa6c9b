"""The same values in each storage format that fits the rank: finds kernels that assume ND."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.setting import NotApplicableError, Placed, Setting
from npu_testkit._layout.blocking import fits
from npu_testkit._layout.ids import BASE_OF, NZ_BLOCK_WIDTHS, PLAIN, Format
from npu_testkit._probes.variant import Subject, Variant

_DEFAULTS = {4: Format.NCHW, 5: Format.NCDHW}
_SWITCHED_OFF = "internal formats are switched off (see torch.npu.config.allow_internal_format)"


def suits(format: Format, shape: tuple[int, ...]) -> bool:
    """Tell whether a tensor can have the format, and would not have it anyway."""
    rank = len(shape)
    lowest = 2 if format == Format.FRACTAL_NZ else 1
    return rank >= lowest and all(shape) and fits(rank, format) and format != _DEFAULTS.get(rank, Format.ND)


def _place(format: Format, values: torch.Tensor, device: torch.device) -> Placed:
    if not suits(format, tuple(values.shape)):
        raise NotApplicableError("the format does not fit the shape")
    plain = values.contiguous().to(device, copy=True)
    try:
        stored = backend().cast_format(plain, format)
    except RuntimeError as error:
        raise NotApplicableError(f"the device cannot make the format: {str(error).splitlines()[0]}") from error
    if backend().format_of(stored) != format:
        raise NotApplicableError("the format did not take effect (see torch.npu.config.allow_internal_format)")
    return Placed(stored)


def variant(target: str, case: Case, names: list[str], format: Format) -> Variant:
    setting = Setting(placements=dict.fromkeys(names, functools.partial(_place, format)))
    kind = "plain" if format in PLAIN else "internal"
    skipped = "" if kind == "plain" or backend().has_internal_formats() else _SWITCHED_OFF
    return Variant(kind, f"{target} in format {format}", case, setting, in_format=True, exotic=True, skipped=skipped)


def probe(subject: Subject) -> Iterator[Variant]:
    if not backend().has_formats:
        reason = f"Ascend formats are not applicable on {backend().device}"
        yield Variant("internal", "every format", subject.case, skipped=reason)
        return
    for target, names in subject.targets.items():
        for format in sorted(BASE_OF.keys() - NZ_BLOCK_WIDTHS.keys(), key=lambda each: (each in PLAIN, each)):
            if fitting := subject.fitting(names, functools.partial(suits, format)):
                yield variant(target, subject.cheap_case, fitting, format)
