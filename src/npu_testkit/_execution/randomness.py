"""Saving, restoring and comparing the global random streams."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from npu_testkit._device.selection import backend


def _numpy_state() -> dict[str, Any]:
    """Lists can be compared, and numpy restores them ten times faster than arrays."""
    found: dict[str, Any] = dict(np.random.get_state(legacy=False))
    found["state"] = {key: np.asarray(part).tolist() for key, part in found["state"].items()}
    return found


class RandomState:
    """The present state of Python's, numpy's and torch's streams, the device's included."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = _numpy_state()
        self._cpu = torch.get_rng_state()
        self._device = backend().rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        backend().set_rng_state(self._device)

    def device_drew(self) -> bool:
        """Tell whether the device's stream has moved since."""
        return not torch.equal(self._device, backend().rng_state())

    def host_drew(self) -> bool:
        """Tell whether any other stream has moved since."""
        return (
            not torch.equal(self._cpu, torch.get_rng_state())
            or self._python != random.getstate()
            or self._numpy["state"] != _numpy_state()["state"]
        )


@contextlib.contextmanager
def preserved_random_state() -> Iterator[RandomState]:
    """Put every stream back on leaving. Call `restore` on the yielded state to start each side alike."""
    state = RandomState()
    try:
        yield state
    finally:
        state.restore()
