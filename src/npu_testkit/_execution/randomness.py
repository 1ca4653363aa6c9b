"""Saving, restoring and comparing the global random streams."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from npu_testkit._device.backend import Backend
from npu_testkit._device.selection import backend


class RandomState:
    """The present state of Python's, numpy's and torch's streams, and of a device's: by default the one under test."""

    def __init__(self, device: Backend | None = None) -> None:
        self._backend = device or backend()
        self.host, self._device = host_streams(), self._backend.rng_state()

    def restore(self) -> None:
        restore_host_streams(self.host)
        self._backend.set_rng_state(self._device)

    def device_drew(self) -> bool:
        return not torch.equal(self._device, self._backend.rng_state())

    def host_drew(self) -> bool:
        return self.host != host_streams()


@contextlib.contextmanager
def preserved_random_state(device: Backend | None = None) -> Iterator[RandomState]:
    """Put every stream back on leaving. Call `restore` on the yielded state to start each side alike."""
    state = RandomState(device)
    try:
        yield state
    finally:
        state.restore()


def host_streams() -> dict[str, Any]:
    """Return JSON data, which recordings store. numpy also restores lists ten times faster than arrays."""
    numpy: dict[str, Any] = dict(np.random.get_state(legacy=False))
    numpy["state"] = {key: np.asarray(part).tolist() for key, part in numpy["state"].items()}
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state().numpy().tobytes().hex()}


def restore_host_streams(state: dict[str, Any]) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))
