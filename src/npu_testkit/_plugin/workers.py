"""What pytest-xdist's workers need to know before they import anything: their settings and their card."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable
from typing import Any

from npu_testkit._base import settings
from npu_testkit._device import loading

_SLOT_VARIABLE = "NPU_TESTKIT_WORKER_SLOT"


def prepare(specs: Iterable[Any]) -> None:
    """Number the workers of each machine from 0. A worker that replaces a crashed one inherits its spec, and card."""
    taken: collections.Counter[tuple[str, ...]] = collections.Counter()
    for spec in specs:
        machine = _machine(spec)
        spec.env[_SLOT_VARIABLE] = str(taken[machine])
        taken[machine] += 1
        # Not the variables that choose cards: those describe one machine, and a remote worker has its own.
        for variable, value in settings.given().items():
            spec.env.setdefault(variable, value)


def take_slot() -> None:
    """Adopt the number that `prepare` gave this process, if it is a worker. Its own children must not inherit it."""
    slot = os.environ.pop(_SLOT_VARIABLE, None)
    if slot is not None:
        loading.worker_slot = int(slot)


def _machine(spec: Any) -> tuple[str, ...]:
    if spec.ssh:
        host = spec.ssh.split()[-1].rpartition("@")[2]
    elif spec.socket:
        host = spec.socket.rpartition(":")[0]
    else:
        host = spec.vagrant_ssh or "localhost"
    return spec.via or "", "localhost" if host == "127.0.0.1" else host
