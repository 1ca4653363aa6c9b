"""Choosing and starting the device under test."""

from __future__ import annotations

import sys
import threading

import torch

from npu_testkit._base import current_run, settings
from npu_testkit._base.errors import DeviceError
from npu_testkit._device import ascend, loading
from npu_testkit._device.backend import Backend

_backend: Backend | None = None
_starting = threading.RLock()


def backend() -> Backend:
    """Return the device under test, starting it on first use."""
    global _backend
    current_run.device_requests += 1
    if _backend is None:
        with _starting:
            if _backend is None:
                started = _start(settings.device_choice())
                _backend, current_run.device_info = started, started.info
                if current_run.announce_device and (notice := current_run.simulation_notice()):
                    print(f"npu-testkit: {notice}", file=sys.stderr)
    if _backend.fatal_error is not None:
        _backend.require_alive()
    return _backend


def started_backend() -> Backend | None:
    """Return the device under test if it has started, without starting it."""
    return _backend


def device() -> torch.device:
    """Return the device under test, starting it on first use.

    `NPU_TESTKIT_DEVICE` chooses it. Left unset, it means a card where torch_npu is installed, and the simulator
    elsewhere.

    Raises:
        DeviceError: The chosen device cannot be used, or has stopped computing after an error.
            No other device is used in its place.
        ValueError: A variable has a value that is not valid.
    """
    return backend().device


def _start(choice: str) -> Backend:
    reason = f"{settings.DEVICE_VARIABLE}={choice}"
    if choice == "auto":
        installed = loading.torch_npu_is_installed()
        choice, reason = ("npu", "torch_npu is installed") if installed else ("sim", "torch_npu is not installed")
    kind, _, index = choice.partition(":")
    if kind not in ("sim", "npu"):
        return _start_other(choice, reason)
    card = settings.card()  # validated on the simulator too, so that a slip shows before it reaches a card
    if kind == "sim":
        return ascend.start_simulator(card, reason)
    return ascend.start_hardware(int(index) if index else card, reason)


def _start_other(choice: str, reason: str) -> Backend:
    try:
        placed = torch.zeros(1, device=choice).device
        module = torch.get_device_module(placed.type)
        if placed.index and hasattr(module, "set_device"):
            module.set_device(placed)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(
            f"{reason}, but torch cannot use that device: {cause}\n"
            f"Set {settings.DEVICE_VARIABLE}=sim to use the simulator."
        ) from error
    name = module.get_device_name(placed) if hasattr(module, "get_device_name") else placed.type
    return Backend(current_run.DeviceInfo("other", str(placed), name, reason))
