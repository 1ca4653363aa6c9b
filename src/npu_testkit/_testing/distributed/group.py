"""Joining a process group on one machine."""

from __future__ import annotations

from datetime import timedelta

import torch


def join(backend: str, world_size: int, rank: int, file: str, timeout: timedelta | None = None) -> None:
    """Meet the other ranks at a file. With "hccl", each rank takes the card of its own number."""
    if backend == "hccl":
        torch.get_device_module("npu").set_device(rank)
    torch.distributed.init_process_group(backend, f"file://{file}", timeout, world_size, rank)
