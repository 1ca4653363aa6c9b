"""The card's queue of work. Work is done when its call returns, unless a mode of the calling thread holds it back."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim.signature import Arguments, Signature

_COPIES = ("_to_copy", "copy_")
# torch tags these as having results whose shape depends on values, but that holds only for some arguments.
_SHAPE_DEPENDS_ON_VALUES: dict[str, Callable[[Arguments], bool]] = {
    "index": lambda call: any(
        each.dtype in (torch.bool, torch.uint8) for each in tensors_in(call["indices"]) if not each.is_cpu
    ),
    "one_hot": lambda call: call.get("num_classes", -1) == -1,
    "repeat_interleave": lambda call: call.get("output_size") is None,
    "_ctc_loss": lambda call: isinstance(call["input_lengths"], torch.Tensor),
}


@dataclass
class Work:
    """One call that a card would queue.

    Attributes:
        written: The tensors that it changes, apart from those that other work inside it changes.
        signature: Set for one of torch's operators.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Arguments
    written: Sequence[torch.Tensor]
    signature: Signature | None = None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def arguments(self) -> Arguments:
        return self.signature.bind(self.args, self.kwargs) if self.signature else {}

    def copy_direction(self) -> tuple[str, str] | None:
        """Return the device types that a copy goes from and to."""
        if self.name not in _COPIES:
            return None
        call = self.arguments
        if self.name == "_to_copy":
            return call["self"].device.type, (call.get("device") or call["self"].device).type
        is_scalar = not isinstance(call["src"], torch.Tensor) or (call["src"].is_cpu and call["src"].dim() == 0)
        return None if is_scalar else (call["src"].device.type, call["self"].device.type)

    def blocks_the_host(self) -> bool:
        """Tell whether the call returns only once the card has finished all earlier work."""
        if self.signature is None:
            return False
        call = self.arguments
        if direction := self.copy_direction():
            # A card can write to the host later only if that memory is pinned.
            pageable = self.name == "copy_" and call["self"].is_cpu and not call["self"].is_pinned()
            return "cpu" in direction and (pageable or not call.get("non_blocking"))
        if rule := _SHAPE_DEPENDS_ON_VALUES.get(self.name):
            return rule(call)
        tags = self.signature.operator.tags
        return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


class Mode:
    """Decides what becomes of the work that one thread submits."""

    running = False

    def run(self, work: Work) -> Any:
        return work.run()

    def run_part(self, work: Work) -> Any:
        """Run work that is submitted from inside other work."""
        return work.run()

    def position(self) -> int:
        """Return a mark of the work so far, for `synchronize`."""
        return 0

    def synchronize(self, caller: str, until: int | None) -> None:
        """The host waits for the work before a mark, or for all of it."""


modes: dict[int, Mode] = {}
"""The innermost mode of each thread that has one."""

waits: list[Callable[[], None]] = []
"""Each waits for work on a stream of its own, such as a collective. Synchronizing the whole device calls them."""


def current_mode() -> Mode | None:
    return modes.get(threading.get_ident())


@contextlib.contextmanager
def using(mode: Mode) -> Iterator[None]:
    thread, outer = threading.get_ident(), current_mode()
    try:
        modes[thread] = mode
        yield
    finally:
        if outer is None:
            modes.pop(thread, None)
        else:
            modes[thread] = outer


def submit(
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Arguments,
    written: Sequence[torch.Tensor] = (),
    signature: Signature | None = None,
) -> Any:
    """Run a function as one piece of the card's work, whatever operators and copies to the host it is made of."""
    mode = current_mode()
    if mode is None:
        return function(*args, **kwargs)
    work = Work(name, function, args, kwargs, written, signature)
    if mode.running:
        return mode.run_part(work)
    try:
        mode.running = True
        return mode.run(work)
    finally:
        mode.running = False


def submit_operator(signature: Signature, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Any:
    if not signature.moves_data:
        return kernel(*args, **kwargs)
    written = tensors_in(*map(signature.bind(args, kwargs).get, signature.written))
    return submit(signature.name, kernel, args, kwargs, written, signature)


def synchronize(caller: str, until: int | None = None) -> None:
    if (mode := current_mode()) and not mode.running:
        mode.synchronize(caller, until)
