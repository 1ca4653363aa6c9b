"""Running an operator while one stream has all the work. Nothing can race then, so the queue is left out."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import machine, memory, queue, usage
from npu_testkit._sim.ordering import footprints, races, timelines

_STREAM, _USAGE = timelines.defaults[0], usage.of_card[0]


def holds() -> bool:
    return machine.count == 1 and not (timelines.crowded or queue.running.is_inside)


def wait() -> None:
    """The host waits for the stream. A call that does so needs no note, since no later work can overtake it."""
    _USAGE.settle()
    timelines.host_has_seen(_STREAM.times())


def submit(work: queue.Work) -> Any:
    """Do as `queue.submit`, for one of torch's operators whose kernel submits no work of its own."""
    assert work.signature
    if not holds() or (work.signature.family in footprints.INDEXED and timelines.has_had_streams()):
        return queue.submit(work)
    operands, has_other_memory = tensors_in(*work.args, *work.kwargs.values()), False
    for tensor in operands:
        if type(tensor) not in (Tensor, Parameter) or not queue.is_dense(tensor):
            return queue.submit(work)
        has_other_memory |= tensor.is_cpu or tensor.is_meta
    if work.blocks_the_host():
        wait()
        return work.function(*work.args, **work.kwargs)
    if has_other_memory or work.name == "_to_copy":  # a copy to or from pinned memory stays in flight
        return queue.submit(work)
    at = _STREAM.latest = races.stamp(work.name, 2)
    for tensor in operands if work.signature.reads_values else ():
        if tensor.numel():
            held, geometry = memory.memory_of(tensor.untyped_storage()), memory.geometry_of(tensor)
            access = _STREAM, id(tensor) in map(id, work.written), None if geometry == held.geometry else geometry
            races.note(held.tracked, access, at)
    result = work.function(*work.args, **work.kwargs)
    for tensor in tensors_in(result):
        is_new = id(tensor) not in map(id, operands) and not (tensor.is_cpu or tensor.is_meta)
        if is_new and queue.is_dense(tensor) and tensor.numel():
            memory.memory_of(tensor.untyped_storage()).write = at
    return result
