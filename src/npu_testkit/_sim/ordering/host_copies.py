"""Copies between a card and pinned memory, which are in flight until the host has waited for them.

While one is, the tensor that it was given has a class of its own, which sees what the host does with it. Other ways to
the same bytes, such as an earlier numpy view, cannot be seen. For those the source of a copy is compared afterwards,
and its target holds poison.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from npu_testkit._base import allowing
from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import memory, tracing
from npu_testkit._sim.ordering import footprints, races, timelines
from npu_testkit._sim.ordering.races import Stamp, Tracked
from npu_testkit._sim.ordering.timelines import Timeline
from npu_testkit._sim.signature import Signature
from npu_testkit._sim.unsafe.addresses import bytes_of

_READ_WITHOUT_AN_OPERATOR = frozenset({"tolist", "numpy", "__array__", "__reduce_ex__", "__deepcopy__", "__repr__"})
_lock = threading.RLock()


@dataclass
class _Copy:
    """A copy in flight.

    Attributes:
        held: For a copy to the card, a checksum of its source. For one to the host, the bytes that will arrive.
    """

    timeline: Timeline
    at: Stamp
    span: slice
    held: int | bytes


class _Buffer(Tracked):
    """A storage in pinned memory."""

    def __init__(self) -> None:
        self.copies: list[_Copy] = []
        self.ends_at: dict[Timeline, int] = {}

    def describe(self) -> str:
        return "a buffer in pinned memory"


_buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Buffer] = weakref.WeakKeyDictionary()
# The tensors through which the program is known to reach each storage. A replay has only the address.
_handles: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakValueDictionary[int, Tensor]]
_handles = weakref.WeakKeyDictionary()


def _span(tensor: Tensor) -> slice:
    geometry = memory.geometry_of(tensor)
    return slice(geometry[3] * tensor.itemsize, footprints.bytes_needed(geometry))


def _meet(first: slice, second: slice) -> bool:
    return bool(first.start < second.stop and second.start < first.stop)


def _end(storage: torch.UntypedStorage, copies: list[_Copy], caller: str) -> None:
    changed, stored = [], bytes_of(storage).cast("B")
    _buffers[storage].copies = [each for each in _buffers[storage].copies if not any(each is x for x in copies)]
    for copy in (each for each in copies if each.span.stop <= len(stored)):
        if isinstance(copy.held, bytes):
            stored[copy.span] = copy.held
        elif zlib.crc32(stored[copy.span]) != copy.held:
            changed.append(copy)
    for copy in changed[:1]:
        races.report(
            f"A race on a buffer in pinned memory:\n  read by {copy.at[1]} on {copy.timeline.name}, at "
            f"{races.place(copy.at)}\n  written by the host after that, and before {caller} at "
            f"{races.place(races.stamp(caller))}\nA card reads the buffer when the copy's turn comes. Before you fill "
            "it again, call synchronize() on that stream, or on an event recorded behind the copy."
        )


def before_use(tensor: Tensor, timeline: Timeline, writes: bool, at: Stamp) -> None:
    """The card is about to read or write a pinned tensor. What it does there comes after its own earlier copies."""
    with _lock:
        buffer, span = _buffers.setdefault(storage := tensor.untyped_storage(), _Buffer()), _span(tensor)
        races.touch(buffer, (timeline, writes, memory.geometry_of(tensor)), at)
        _end(storage, [x for x in buffer.copies if _meet(x.span, span)], at[1])


def after_use(tensor: Tensor, timeline: Timeline, writes: bool, at: Stamp) -> None:
    """Leave the tensor in flight."""
    _remember(tensor, tensor._base)
    if timeline.capture or not tensor.numel():
        return
    with _lock:
        buffer, span = _buffers.setdefault(storage := tensor.untyped_storage(), _Buffer()), _span(tensor)
        races.note(buffer, (timeline, writes, memory.geometry_of(tensor)), at)
        buffer.ends_at[timeline] = at[0]
        if tensor.is_contiguous() and not (writes and "races" in allowing.allowed()):
            stored = bytes_of(storage).cast("B")[span]
            buffer.copies.append(_Copy(timeline, at, span, bytes(stored) if writes else zlib.crc32(stored)))
            if writes:
                memory.poison(tensor)
        _give_class(storage, _InFlight)


def hand_over(result: Tensor, target: Tensor, timeline: Timeline, at: Stamp) -> None:
    """Work that was recorded has made a new pinned tensor. Have it arrive in the one that its first call returned."""
    before_use(result, timeline, False, at)
    before_use(target, timeline, True, at)
    after_use(target.copy_(result), timeline, True, at)


def _remember(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if type(tensor) is Tensor:
            _handles.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())[id(tensor)] = tensor


def _give_class(storage: torch.UntypedStorage, kind: type[Tensor]) -> None:
    for tensor in list(_handles.get(storage, {}).values()):
        tensor.__class__ = kind


def _settle() -> None:
    if not _buffers:
        return
    with _lock, contextlib.ExitStack() as stack:  # an error for one buffer leaves no other half done
        for storage, buffer in list(_buffers.items()):
            if all(time <= timeline.done for timeline, time in buffer.ends_at.items()):
                stack.callback(_buffers.pop, storage, None)
                _give_class(storage, Tensor)
            if ended := [copy for copy in buffer.copies if copy.at[0] <= copy.timeline.done]:
                stack.callback(_end, storage, ended, "the wait")


timelines.after_host_waits.append(_settle)


def _on_host(tensor: Tensor, name: str, *, writes: bool) -> None:
    if buffer := _buffers.get(tensor.untyped_storage()):
        races.check(buffer, (timelines.HOST, writes, memory.geometry_of(tensor)), races.stamp(name))


def _has_changed_a_source(tensor: Tensor) -> bool:
    """Writing the values that a copy is already reading is no race. Servers do that at every step."""
    with _lock:
        buffer, span = _buffers.get(storage := tensor.untyped_storage()), _span(tensor)
        stored = bytes_of(storage).cast("B")
        copies = [each for each in (buffer.copies if buffer else ()) if _meet(each.span, span)]
        changed = [
            each for each in copies if isinstance(each.held, bytes) or each.held != zlib.crc32(stored[each.span])
        ]
        if buffer:  # one report is enough
            buffer.copies = [each for each in buffer.copies if not any(each is other for other in changed)]
    return bool(changed)


class _HostOperators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operator imports torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = (signature := Signature(func)).bind(args, kwargs or {})
        operands = tensors_in(call)
        is_for_the_card = "npu" in {call.get("device") and call["device"].type, *(x.device.type for x in operands)}
        if is_for_the_card or not (signature.moves_data and signature.reads_values):
            return func(*args, **kwargs or {})
        written = tensors_in(*map(call.get, signature.written))
        for tensor in (each for each in operands if each.layout is torch.strided):
            _on_host(tensor, signature.name, writes=False)
        result = func(*args, **kwargs or {})
        for tensor in (each for each in written if each.layout is torch.strided and _has_changed_a_source(each)):
            _on_host(tensor, signature.name, writes=True)
        return result


class _InFlight(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if (name := getattr(func, "__name__", "")) in _READ_WITHOUT_AN_OPERATOR:
                _on_host(args[0], name, writes=False)
            with _HostOperators():  # type: ignore[no-untyped-call, unused-ignore]
                result = func(*args, **kwargs or {})
            for view in tensors_in(result):
                if view.is_cpu and view.layout is torch.strided and view.untyped_storage() in _buffers:
                    _remember(view)
                    _give_class(view.untyped_storage(), _InFlight)
        return result


tracing.break_graph_at(_InFlight.__torch_function__.__func__)  # type: ignore[attr-defined]
