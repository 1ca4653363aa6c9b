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
        self.watched: list[weakref.ref[Tensor]] = []
        self.ends_at: dict[Timeline, int] = {}

    def describe(self) -> str:
        return "a buffer in pinned memory"


_buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Buffer] = weakref.WeakKeyDictionary()


def _span(tensor: Tensor) -> slice:
    geometry = memory.geometry_of(tensor)
    return slice(geometry[3] * tensor.itemsize, footprints.bytes_needed(geometry))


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
        _end(storage, [x for x in buffer.copies if x.span.start < span.stop and span.start < x.span.stop], at[1])


def after_use(tensor: Tensor, timeline: Timeline, writes: bool, at: Stamp) -> None:
    """Leave the tensor in flight."""
    if timeline.capture or not tensor.numel():
        return
    with _lock:
        buffer, span = _buffers.setdefault(storage := tensor.untyped_storage(), _Buffer()), _span(tensor)
        races.note(buffer, (timeline, writes, memory.geometry_of(tensor)), at)
        buffer.ends_at[timeline] = at[0]
        if tensor.is_contiguous() and "races" not in allowing.allowed():
            stored = bytes_of(storage).cast("B")[span]
            buffer.copies.append(_Copy(timeline, at, span, bytes(stored) if writes else zlib.crc32(stored)))
            if writes:
                memory.poison(tensor)
        _watch(buffer, tensor, tensor._base)


def hand_over(result: Tensor, target: Tensor, timeline: Timeline, at: Stamp) -> None:
    """Work that was recorded has made a new pinned tensor. Have it arrive in the one that its first call returned."""
    before_use(result, timeline, False, at)
    before_use(target, timeline, True, at)
    after_use(target.copy_(result), timeline, True, at)


def _watch(buffer: _Buffer, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if type(tensor) is Tensor:
            tensor.__class__ = _InFlight
            buffer.watched = [*(each for each in buffer.watched if each() is not None), weakref.ref(tensor)]


def _settle() -> None:
    if not _buffers:
        return
    with _lock, contextlib.ExitStack() as stack:  # an error for one buffer leaves no other half done
        for storage, buffer in list(_buffers.items()):
            if all(time <= timeline.done for timeline, time in buffer.ends_at.items()):
                stack.callback(_buffers.pop, storage, None)
                for tensor in (tensor for each in buffer.watched if (tensor := each()) is not None):
                    tensor.__class__ = Tensor
            if ended := [copy for copy in buffer.copies if copy.at[0] <= copy.timeline.done]:
                stack.callback(_end, storage, ended, "the wait")


timelines.after_host_waits.append(_settle)


def _on_host(tensor: Tensor, writes: bool, name: str) -> None:
    if tensor.layout is torch.strided and (buffer := _buffers.get(tensor.untyped_storage())):
        with _lock:
            races.check(buffer, (timelines.HOST, writes, memory.geometry_of(tensor)), races.stamp(name))
            if writes:  # `allow` has accepted that, so it need not be found again
                span = _span(tensor)
                buffer.copies = [x for x in buffer.copies if x.span.stop <= span.start or span.stop <= x.span.start]


class _HostOperators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operator imports torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = (signature := Signature(func)).bind(args, kwargs or {})
        operands = tensors_in(call)
        is_for_the_card = "npu" in {call.get("device") and call["device"].type, *(x.device.type for x in operands)}
        if signature.moves_data and signature.reads_values and not is_for_the_card:
            for name in signature.tensors:
                for tensor in tensors_in(call.get(name)):
                    _on_host(tensor, name in signature.written, signature.name)
        return func(*args, **kwargs or {})


class _InFlight(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if (name := getattr(func, "__name__", "")) in _READ_WITHOUT_AN_OPERATOR:
                _on_host(args[0], False, name)
            with _HostOperators():  # type: ignore[no-untyped-call, unused-ignore]
                result = func(*args, **kwargs or {})
            for view in tensors_in(result):
                if view.is_cpu and view.layout is torch.strided and (buffer := _buffers.get(view.untyped_storage())):
                    _watch(buffer, view)
        return result


tracing.break_graph_at(_InFlight.__torch_function__.__func__)  # type: ignore[attr-defined]
