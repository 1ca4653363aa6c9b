"""The doctor's checks. Each tries one thing that the library relies on; it returns a remark, or raises."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch

from npu_testkit._base.errors import MismatchError
from npu_testkit._checks.function.api import assert_parity
from npu_testkit._compare.api import assert_close
from npu_testkit._device.ascend import AscendBackend
from npu_testkit._device.selection import backend
from npu_testkit._layout.ids import Format


def describe_device() -> list[tuple[str, str]]:
    device = backend()
    facts = [("chosen", device.info.describe()), ("because", device.info.reason)]
    questions: dict[str, Callable[[], object]] = {
        "visible devices": device.device_count,
        "fp32 convolution operands": lambda: _precision(device.operand_bits().conv),
        "fp32 matmul operands": lambda: _precision(device.operand_bits().matmul),
        "fp16 overflow": lambda: "saturates" if device.saturates() else "gives infinity",
    }
    if isinstance(device, AscendBackend) and device.info.is_torch_npu:
        questions["CANN"] = device.cann_version
    return facts + [(name, _answer(question)) for name, question in questions.items()]


def _precision(bits: int | None) -> str:
    return "full precision" if bits is None else f"{bits} mantissa bits"


def _answer(question: Callable[[], object]) -> str:
    try:
        return str(question())
    except Exception as error:
        return f"unknown ({type(error).__name__}: {error})"


def _sample(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def _copy() -> None:
    values = _sample(5, 7)
    on_device = values.to(backend().device, copy=True)
    backend().synchronize()
    assert_close(on_device.cpu(), values, rtol=0, atol=0)


def _formats() -> str:
    device = backend()
    if not device.has_formats:
        return "not applicable"
    values = _sample(2, 17, 5, 3, dtype=torch.float16)
    applied = []
    for wanted in (Format.NC1HWC0, Format.FRACTAL_Z, Format.FRACTAL_NZ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a refused format is reported below
            cast = device.cast_format(values.to(device.device), wanted)
        assert_close(cast.cpu(), values, rtol=0, atol=0)
        if device.format_of(cast) == wanted:
            applied.append(wanted.name)
    return f"ok: {', '.join(applied)}" if applied else "none applied; see torch.npu.config.allow_internal_format"


def _random_state() -> None:
    device = backend()
    state = device.rng_state()
    first = torch.rand(8, device=device.device).cpu()
    device.set_rng_state(state)
    assert_close(torch.rand(8, device=device.device).cpu(), first, rtol=0, atol=0)


def _parity(fn: Callable[..., torch.Tensor], dtype: torch.dtype, *shapes: tuple[int, ...]) -> Callable[[], None]:
    return lambda: assert_parity(fn, tuple(_sample(*shape, dtype=dtype).requires_grad_() for shape in shapes))


def _planted_fault() -> None:
    try:
        assert_parity(lambda x: x.tanh() * 1.02, (_sample(64),), reference=torch.tanh)
    except MismatchError:
        return
    raise RuntimeError("a result that is 2% off passed")


CHECKS: dict[str, Callable[[], str | None]] = {
    "copy there and back": _copy,
    "storage formats": _formats,
    "random state": _random_state,
    "fp32 multiply and gradients": _parity(torch.mul, torch.float32, (33, 17), (17,)),
    "fp16 matmul and gradients": _parity(torch.matmul, torch.float16, (17, 64), (64, 33)),
    "fp32 conv2d and gradients": _parity(torch.nn.functional.conv2d, torch.float32, (2, 3, 9, 9), (4, 3, 3, 3)),
    "a planted fault is caught": _planted_fault,
}
