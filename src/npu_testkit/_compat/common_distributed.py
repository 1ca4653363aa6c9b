"""The names of `torch_npu.testing.common_distributed`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed

from npu_testkit._device.selection import backend as device_under_test
from npu_testkit._testing.distributed import group
from npu_testkit._testing.wrapping import Target, Test, skip_when

__all__ = ["TEST_SKIPS", "TestSkip", "init_pg", "skipIfUnsupportMultiNPU", "with_comms"]


class TestSkip(NamedTuple):
    """A skip that a rank's process can ask for.

    Attributes:
        exit_code: The code with which the process exits.
        message: The reason for the skip.
    """

    exit_code: int
    message: str


setattr(TestSkip, "__test__", False)  # noqa: B010  (or pytest would try to collect it)

TEST_SKIPS = {
    "multi-npu": TestSkip(75, "Multi-NPU condition not satisfied"),
    **{f"multi-npu-{count}": TestSkip(75, f"Need at least {count} ASCEND devices") for count in range(1, 9)},
    "hccl": TestSkip(76, "c10d not compiled with HCCL support"),
    "known_issues": TestSkip(77, "Test skipped due to known issues"),
}
"""The skips that torch_npu defines, by name."""


def _card_count() -> int:
    device = device_under_test()
    return device.device_count() if device.device.type == "npu" else 0


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Target], Target]:
    """Skip a test, or a class, unless that many cards are visible."""

    def reason() -> str | None:
        return f"Multi-NPU {npu_number_needed} condition not satisfied" if _card_count() < npu_number_needed else None

    return lambda test: skip_when(reason, test)


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    """Start a process group that meets at a file. With "hccl", each rank takes the card of its own number.

    Raises:
        RuntimeError: The backend is neither "hccl" nor "gloo", or the cards for "hccl" are missing.
    """
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported! Use hccl or gloo.")
    if backend == "hccl" and _card_count() < world_size:
        raise RuntimeError(f"Need at least {world_size} ASCEND devices")
    group.join(backend, world_size, rank, file_name)


def with_comms(func: Test) -> Test:
    """Run a test method inside a process group: hccl if there is a card for each rank, else gloo.

    The test's class provides `world_size`, `rank`, `file_name` and `destroy_pg()`.
    """
    if not callable(func):
        raise RuntimeError(f"Test function is {func!r}.")

    @functools.wraps(func)
    def in_group(self: Any, *args: object, **kwargs: object) -> None:
        on_cards = _card_count() >= self.world_size
        init_pg("hccl" if on_cards else "gloo", self.world_size, self.rank, self.file_name)
        if _card_count():
            torch.get_device_module("npu").manual_seed(0)
        try:
            func(self, *args, **kwargs)
        except BaseException:
            # Not destroy_pg(), whose barrier would wait for ranks that are stuck in a collective.
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
            raise
        self.destroy_pg()

    return in_group
