"""Submitting work to a card's current stream, and waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import machine, memory, usage
from npu_testkit._sim.ordering import footprints, host_copies, races, timelines
from npu_testkit._sim.ordering.footprints import Footprint
from npu_testkit._sim.ordering.races import Stamp
from npu_testkit._sim.ordering.timelines import Mark, Timeline
from npu_testkit._sim.signature import Arguments, Signature
from npu_testkit._sim.transfer import Transfer

T = TypeVar("T")

COPIES = ("_to_copy", "copy_")
OF_A_STAND_IN = "npu_testkit.stand_in"
"""In the metadata of autograd's nodes for a stand-in's copies to and from the host, which a card does not make."""
# torch tags these as having results whose shape depends on values, but that holds only for some arguments.
_SHAPE_DEPENDS_ON_VALUES: dict[str, Callable[[Arguments], bool]] = {
    "index": lambda call: any(
        each.dtype in (torch.bool, torch.uint8) for each in tensors_in(call["indices"]) if not each.is_cpu
    ),
    "one_hot": lambda call: call.get("num_classes", -1) == -1,
    "repeat_interleave": lambda call: call.get("output_size") is None,
    "_ctc_loss": lambda call: isinstance(call["input_lengths"], Tensor),
}

waits: list[Callable[[], None]] = []
"""Each waits for work that really takes time, such as a collective. Synchronizing the whole device calls them."""


@dataclass
class Work:
    """One call that a card would queue.

    Attributes:
        written: The tensors that it may change, apart from those that other work inside it changes.
        names: Those of its positional arguments.
        signature: Set for one of torch's operators.
        notes_its_accesses: It calls `touch` itself, since only it knows which bytes it reads and writes.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Arguments
    written: Sequence[Tensor] = ()
    names: Sequence[str] = ()
    signature: Signature | None = None
    notes_its_accesses: bool = False

    @property
    def arguments(self) -> Arguments:
        return dict(zip(self.names, self.args, strict=False), **self.kwargs)

    def copy_direction(self) -> tuple[torch.device, torch.device] | None:
        """Return the devices that a copy goes from and to."""
        if self.name not in COPIES:
            return None
        if self.name == "_to_copy":
            return self.args[0].device, self.kwargs.get("device") or self.args[0].device
        target, source = self.args[:2]
        is_scalar = not isinstance(source, Tensor) or (source.is_cpu and source.dim() == 0 and not source.is_pinned())
        return None if is_scalar else (source.device, target.device)

    def blocks_the_host(self) -> bool:
        """Tell whether the call returns only once the card has finished all earlier work of the stream."""
        if self.signature is None:
            return False
        if direction := self.copy_direction():
            kinds = direction[0].type, direction[1].type
            if kinds[0] == kinds[1]:
                return direction[1].index not in (None, direction[0].index)
            if (node := torch._C._current_autograd_node()) and OF_A_STAND_IN in node.metadata:  # type: ignore[operator]
                return False
            # A card can reach the host's memory later only if that is pinned, and in one piece.
            is_late = self.arguments.get("non_blocking") and all(
                each.is_pinned() and each.is_contiguous() for each in tensors_in(self.args) if each.is_cpu
            )
            return "meta" not in kinds and not is_late
        if rule := _SHAPE_DEPENDS_ON_VALUES.get(self.name):
            return rule(self.arguments)
        return self.signature.depends_on_values


class _Running(threading.local):
    """The work that this thread is computing. Without a timeline, it is run only for the shapes of its results."""

    is_inside = False
    timeline: Timeline | None = None
    at: Stamp
    before_writing: Callable[[Sequence[Tensor]], None] | None = None
    capture: Any = None
    """A capture that this thread has begun, and during which it may wait for no stream."""


running = _Running()


def is_dense(tensor: Tensor) -> bool:
    """Tell whether it has bytes and strides of its own."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_nested or is_wrapper) and torch._C._has_storage(tensor)


def touch(tensor: Tensor, writes: bool, part: Footprint = None, timeline: Timeline | None = None) -> None:
    """Tell the race detector what the running work does to a device tensor: by default, to all its elements."""
    if running.timeline is None or not (is_dense(tensor) and tensor.numel()):
        return
    held = memory.memory_of(tensor.untyped_storage())
    if part is None and (geometry := memory.geometry_of(tensor)) != held.geometry:
        part = geometry
    touch_memory(held, writes, part, timeline)


def touch_memory(held: memory.Memory, writes: bool, part: Footprint, timeline: Timeline | None = None) -> None:
    if running.timeline is None:
        return
    timeline = timeline or running.timeline
    if timeline.card != held.card:  # a copy between cards, which waits for both
        timeline = timelines.chosen.timelines[held.card]
    tracked = held.tracked
    if tracked.home and tracked.home.has_forward and torch._C._current_graph_task_id() != -1:
        races.record_stream(tracked, timeline)  # on a card, the backward pass runs on the forward pass's stream
    races.touch(tracked, (timeline, writes, part), running.at)


def _slices(work: Work) -> dict[int, footprints.Slices]:
    call, found = work.arguments, {}
    family = work.signature.family if work.signature else work.name
    for name, (dim, indices, step) in footprints.selections(family, call).items():
        if isinstance(call[name], Tensor) and is_dense(call[name]) and is_dense(indices):
            with torch._C._DisableTorchDispatch():
                chosen = Transfer().read(indices).long()
                chosen = chosen.clone() if work.signature else chosen[chosen >= 0] // step  # -1 pads a table
            found[id(call[name])] = footprints.Slices(memory.geometry_of(call[name]), dim, chosen)
    return found


def _run_and_note(work: Work, timeline: Timeline, is_outermost: bool) -> Any:
    operands, at = tensors_in(work.args, work.kwargs), running.at
    written, slices = {*map(id, work.written)}, _slices(work) if timelines.has_had_streams() else {}
    is_copy = is_outermost and work.name in COPIES
    pinned = [each for each in operands if is_copy and each.is_cpu and is_dense(each) and each.is_pinned()]
    for tensor in pinned:
        host_copies.before_use(tensor, timeline, id(tensor) in written, at)
    if work.signature is None or work.signature.reads_values:
        for tensor in operands:
            if not (tensor.is_cpu or tensor.is_meta):
                touch(tensor, id(tensor) in written, slices.get(id(tensor)))
    result = work.function(*work.args, **work.kwargs)
    given = {*map(id, operands)}
    for tensor in tensors_in(result):
        if id(tensor) in given or tensor.is_meta:
            continue
        if not tensor.is_cpu:
            touch(tensor, True)
        elif is_copy and is_dense(tensor) and tensor.is_pinned():
            pinned.append(tensor)
            written.add(id(tensor))
    if pinned and not work.blocks_the_host():
        for tensor in pinned:
            host_copies.after_use(tensor, timeline, id(tensor) in written, at)
            if id(tensor) in written and is_dense(operands[-1]):
                races.note_target(memory.memory_of(operands[-1].untyped_storage()), timeline, tensor.untyped_storage())
    if timelines.crowded and torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        timeline.has_forward = timeline is not timelines.defaults[timeline.card]
    return result


def _run(work: Work, *, is_outermost: bool) -> Any:
    if running.before_writing:
        running.before_writing(work.written)
    if running.timeline is None or work.notes_its_accesses:
        return work.function(*work.args, **work.kwargs)
    return _run_and_note(work, running.timeline, is_outermost)


def perform(
    timeline: Timeline | None,
    at: Stamp,
    function: Callable[[], T],
    before_writing: Callable[[Sequence[Tensor]], None] | None = None,
) -> T:
    """Make all that a function does one piece of work on a timeline.

    An interrupt can land between a context manager written in Python and its block, and then nothing is restored.
    """
    outer = running.is_inside, running.timeline, running.before_writing, getattr(running, "at", at)
    try:
        running.is_inside, running.timeline, running.before_writing = True, timeline, before_writing
        running.at = timelines.clock.now, *at[1:]
        if timeline:
            timeline.begin_work(running.at)
        with torch._C.DisableTorchFunctionSubclass():
            return function()
    finally:
        running.is_inside, running.timeline, running.before_writing, running.at = outer


def execute(
    work: Work, timeline: Timeline | None, at: Stamp, before_writing: Callable[[Sequence[Tensor]], None] | None = None
) -> Any:
    return perform(timeline, at, lambda: _run(work, is_outermost=True), before_writing)


def _cards_of(work: Work) -> list[int]:
    if machine.count == 1:
        return [0]
    devices = [each.device for each in tensors_in(work.args, work.kwargs)] + [work.kwargs.get("device")]
    cards = {machine.card_of(each): None for each in devices if isinstance(each, torch.device) and each.type == "npu"}
    return list(cards) or [machine.chosen.card]


def submit(work: Work) -> Any:
    """Run a function as one piece of the card's work, whatever operators and copies to the host it is made of."""
    if running.is_inside:
        return _run(work, is_outermost=False)
    streams = [timelines.chosen.timelines[card] for card in _cards_of(work)]
    timeline = streams[0]
    if not work.blocks_the_host():
        if timeline.holder:
            return timeline.holder.take(work, timeline)
        if timeline.backlog:
            from npu_testkit._sim import deferred

            return deferred.postpone(work, timeline)
        return execute(work, timeline, races.stamp(work.name))
    caller = "Reading a value, as .item() or `if tensor:` does," if work.name == "_local_scalar_dense" else work.name
    if direction := work.copy_direction():
        caller = f"A blocking copy from {direction[0].type} to {direction[1].type}"
    synchronize(caller, *streams)
    result = execute(work, timeline, races.stamp(work.name))
    synchronize(caller, *streams)
    return result


def operator_work(signature: Signature, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Work:
    written = tensors_in(*map(signature.bind(args, kwargs).get, signature.written)) if signature.written else ()
    return Work(signature.name, kernel, args, kwargs, written, signature.positional, signature)


def synchronize(caller: str, *targets: Timeline | Mark) -> None:
    """The host waits for the work so far of some streams, or up to some marks."""
    if running.is_inside:
        return
    for target in targets:
        holder = target.holder if isinstance(target, Timeline) else None
        for each in filter(None, (holder, running.capture)):
            each.before_host_waits(caller)
        usage.of_card[(target if isinstance(target, Timeline) else target.timeline).card].settle()
        timelines.host_waits(caller, target.mark() if isinstance(target, Timeline) else target)
