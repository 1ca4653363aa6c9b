"""Noticing that torch_npu handed an operator to the CPU, so that a test would compare the CPU with itself.

There are two ways. torch's own fall-back moves the operands through `aten::_to_cpu`, which nothing else calls. And some
of torch_npu's kernels copy their operands to the host, and call the same operator there.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from npu_testkit._base import user_code

# torch_npu writes this to the process's stderr, not to Python's warnings, and only once for each operator.
WARNING = re.compile(r"The operator '([\w:.]+)' is not currently supported on the NPU backend and will fall back")
# The kernels in op-plugin that may go to the host by themselves: for some dtypes or options, or with an old CANN.
SELF_COPYING = """_embedding_bag_per_sample_weights_backward _masked_softmax _transform_bias_rescale_qkv
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _upsample_nearest_exact1d _upsample_nearest_exact1d_backward _upsample_nearest_exact2d
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d _upsample_nearest_exact3d_backward adaptive_max_pool3d
    adaptive_max_pool3d_backward logit logit_backward scatter_reduce.two scatter_reduce_.two unfold_backward""".split()
_STDERR = 2
_RECENT_BYTES = 4096


def _stderr_size() -> int | None:
    """Return how much stderr holds, if it is a file that can be read back, as under pytest."""
    try:
        status = os.fstat(_STDERR)
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


@dataclass(eq=False)
class _Watch:
    operators: list[str] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)
    stderr_read: int | None = field(default_factory=_stderr_size)


_watches: list[_Watch] = []
_name_by_place: dict[str, str] = {}
_device_calls = threading.local()


def _concerned() -> list[_Watch]:
    """Return this thread's watches. A card runs backward in a thread of its own, which works for any of them."""
    watches = list(_watches)
    own = [each for each in watches if each.thread == threading.get_ident()]
    return own or (watches if len({each.thread for each in watches}) == 1 or _backward_node() else [])


def note(operator: str) -> bool:
    """Record that an operator ran on the CPU. Return whether anything was watching."""
    watches = _concerned()
    for each in watches:
        if operator not in each.operators:
            each.operators.append(operator)
    return bool(watches)


def _backward_node() -> Any:
    return torch._C._current_autograd_node()


def _place() -> str:
    if node := _backward_node():
        return f"an operator in {node.name()}"
    frame, _ = user_code.caller()
    path, line = frame.f_code.co_filename, frame.f_lineno
    return f"an operator in `{linecache.getline(path, line).strip()}` ({Path(path).name}:{line})"


def _just_named(watching: _Watch) -> str | None:
    """Return the operator in the warning that torch_npu has just written. Stderr is only read, never redirected."""
    start, end = watching.stderr_read, _stderr_size()
    watching.stderr_read = end
    if start is None or end is None:
        return None
    try:
        with Path(f"/dev/fd/{_STDERR}").open("rb") as file:  # opened anew, since a shell opens it for writing only
            start = max(start, end - _RECENT_BYTES)
            names = WARNING.findall(os.pread(file.fileno(), max(end - start, 0), start).decode(errors="replace"))
    except OSError:
        return None
    return names[-1] if names else None


def _wrapped(number: complex) -> torch.Tensor:
    """Return a number as torch passes it to a kernel: a tensor that takes part in type promotion as a number does.

    Python gets the plain number from the dispatcher. Only autograd's saved operands hand out such a tensor.
    """
    nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    tracking = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView).add(torch._C.DispatchKey.BackendSelect)
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._ForceDispatchKeyGuard(tracking, nothing),
    ):
        product: Any = torch.ones((), device="cpu", requires_grad=True) * number
        return product.grad_fn._saved_other  # type: ignore[no-any-return]


def _to_cpu(operands: list[Any]) -> list[torch.Tensor]:
    if watches := _concerned():
        place = _place()
        if name := [*map(_just_named, watches)][-1]:
            _name_by_place[place] = name
        note(_name_by_place.get(place, place))
    return [operand.cpu() if isinstance(operand, torch.Tensor) else _wrapped(operand) for operand in operands]


@functools.cache
def _observe_torch_s_fall_back() -> torch.library.Library:
    """Return the registration, which lasts as long as the cache keeps it. Removing it could crash another thread."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_to_cpu", _to_cpu, "PrivateUse1")
    return library


def _observer(operator: Any) -> Callable[..., Any]:
    name = operator.name()

    def observe(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        outer = getattr(_device_calls, "operator", None)
        if outer is operator and args[0].is_cpu:
            note(name)
        try:
            _device_calls.operator = operator if args[0].device.type == "npu" else None
            return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)
        finally:
            _device_calls.operator = outer

    return observe


@functools.cache
def observe_self_copying_kernels() -> torch.library.Library:
    """Notice a call on the host inside the same operator's call on a card. The simulator always makes one."""
    library = torch.library.Library("aten", "IMPL")
    for name in SELF_COPYING:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(operator, _observer(operator), "BackendSelect", with_keyset=True)
    return library


@contextlib.contextmanager
def watch() -> Iterator[list[str]]:
    """Yield a list that gets the operators which fall back in the block: by name where known, or else by place."""
    _observe_torch_s_fall_back()
    watching = _Watch()
    try:
        _watches.append(watching)
        yield watching.operators
    finally:
        _watches.remove(watching)
