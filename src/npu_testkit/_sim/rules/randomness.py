"""Each card's own random stream. As on a card, its whole state is a seed and an offset."""

from __future__ import annotations

import hashlib
import struct
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from npu_testkit._sim import machine, memory, queue
from npu_testkit._sim.ordering import timelines
from npu_testkit._sim.signature import Arguments, Signature, Step

T = TypeVar("T")

_OFFSET_PER_DRAW = 12
HostGenerator: Any = torch.Generator
# The host's state, as checkpoints hold it: three words, the 624 of the Mersenne Twister, and spare normal values.
_FRESH_STATE = HostGenerator().get_state().numpy().tobytes()
_USED, _TWISTER = slice(16, 24), slice(24, 24 + 624 * 8)
# The dispatcher hands a kernel a new Python object for the same generator.
_device_generators: weakref.WeakValueDictionary[int, DeviceGenerator] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class _Position:
    seed: int
    offset: int = 0

    def __bytes__(self) -> bytes:
        return struct.pack("QQ", self.seed, self.offset % 2**64)

    def host_state(self) -> torch.Tensor:
        """Return the state for a draw from here. The host uses 32 bits of a seed, so two places could share one."""
        state = bytearray(_FRESH_STATE)
        state[_TWISTER] = hashlib.shake_128(bytes(self)).digest(_TWISTER.stop - _TWISTER.start)
        return torch.frombuffer(state, dtype=torch.uint8)


class DeviceGenerator(HostGenerator):  # type: ignore[misc]
    """A host generator that stands for one on the device. It gets a new state for each draw."""

    def __new__(cls, device: torch.device) -> Any:
        return super().__new__(cls)

    def __init__(self, device: torch.device) -> None:
        self._device, self._position = device, _Position(super().initial_seed())
        _device_generators[self._cdata] = self

    @property
    def device(self) -> torch.device:
        return self._device

    def manual_seed(self, seed: int, /) -> DeviceGenerator:
        super().manual_seed(seed)  # it checks the seed, and makes it unsigned
        is_captured = timelines.chosen.timelines[machine.chosen.card].clocked.capture and not queue.running.is_inside
        if is_captured and super().initial_seed() != self._position.seed:
            raise RuntimeError("A generator cannot be given another seed while an NPU graph is captured")
        self._position.seed, self._position.offset = super().initial_seed(), 0
        return self

    def initial_seed(self) -> int:
        return self._position.seed

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def get_offset(self) -> int:
        return self._position.offset

    def set_offset(self, offset: int, /) -> DeviceGenerator:
        if not isinstance(offset, int) or offset % 4:
            raise RuntimeError(f"offset must be a multiple of 4, but is {offset!r}")
        self._position.offset = offset % 2**64
        return self

    def get_state(self) -> torch.Tensor:
        return _plainly(lambda: torch.tensor(list(bytes(self._position)), dtype=torch.uint8, device=memory.HOST))

    def set_state(self, new_state: torch.Tensor, /) -> DeviceGenerator:
        if not (isinstance(new_state, torch.Tensor) and new_state.is_cpu and new_state.dtype == torch.uint8):
            raise TypeError("RNG state must be a torch.ByteTensor on the CPU")
        if new_state.numel() not in (8, 16) or not new_state.is_contiguous():
            raise RuntimeError(f"RNG state is wrong size: an npu's is 16 contiguous bytes, not {new_state.numel()}")
        seed, offset = struct.unpack("QQ", _plainly(lambda: new_state.numpy()).tobytes().ljust(16, b"\0"))
        return self.manual_seed(seed).set_offset(offset)

    def clone_state(self) -> DeviceGenerator:
        return DeviceGenerator(self._device).set_state(self.get_state())

    def graphsafe_get_state(self) -> DeviceGenerator:
        return DeviceGenerator(self._device).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: DeviceGenerator, /) -> DeviceGenerator:
        """Share another generator's state from now on."""
        if not isinstance(other, DeviceGenerator):
            raise RuntimeError("graphsafe_set_state takes a generator of the npu")
        self._position = other._position
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (self._device,), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:
        self.set_state(state)


def _plainly(function: Callable[[], T]) -> T:
    """A native generator reads and makes its state with no operator, so no mode or transform may see one."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        return function()


_first_seed = torch.initial_seed()
_defaults: list[DeviceGenerator] = []


def default_generators() -> list[DeviceGenerator]:
    """Return each card's own generator."""
    while len(_defaults) < machine.count:
        _defaults.append(DeviceGenerator(memory.DEVICES[len(_defaults)]).manual_seed(_first_seed))
    return _defaults[: machine.count]


def live_generators() -> list[DeviceGenerator]:
    default_generators()
    return list(_device_generators.values())


def draw_on_card(card: int, signature: Signature, step: Step, arguments: Arguments) -> Any:
    """Run a random operator with the generator that it was given, or else with the card's."""
    given = arguments.get("generator")
    generator = default_generators()[card] if given is None else _device_generators.get(given._cdata)
    if generator is None:
        raise RuntimeError("Expected a 'npu' device type for generator but found 'cpu'")
    if "generator" in signature.names:
        return _draw(generator, generator._position, step, arguments | {"generator": generator})
    host_state = torch.get_rng_state()
    try:
        return _draw(torch.default_generator, generator._position, step, arguments)
    finally:
        torch.set_rng_state(host_state)


def _has_drawn(host: Any) -> bool:
    return any(HostGenerator.get_state(host).numpy().tobytes()[_USED])


def _draw(host: Any, position: _Position, step: Step, arguments: Arguments) -> Any:
    _plainly(lambda: HostGenerator.set_state(host, position.host_state()))
    position.offset = taken = position.offset + _OFFSET_PER_DRAW  # at once, so that another thread gets the next
    try:
        return step(arguments)
    finally:
        # Some random operators draw nothing, as attention without dropout does.
        if position.offset == taken and not _has_drawn(host):
            position.offset -= _OFFSET_PER_DRAW
