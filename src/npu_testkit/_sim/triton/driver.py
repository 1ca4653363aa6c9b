"""What `triton.runtime.driver.active` says about the simulated card."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from triton.backends.compiler import GPUTarget

from npu_testkit._sim import state
from npu_testkit._sim.triton import program


class _Utils:
    def get_device_properties(self, device: object = None) -> dict[str, int]:
        # Huawei's driver gives 1 for the shared memory, which a card does not have.
        return {"max_shared_mem": 1, "num_aicore": state.chip.cube_cores, "num_vectorcore": state.chip.vector_cores}

    def get_arch(self) -> str:
        return state.chip.name

    def get_aicore_num(self) -> int:
        return state.chip.cube_cores

    def get_aivector_core_num(self) -> int:
        return state.chip.vector_cores


class Driver:
    utils = _Utils()

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", state.chip.name, 0)

    def get_device_interface(self) -> Any:
        return torch.get_device_module("npu")

    def get_current_device(self) -> int:
        return int(self.get_device_interface().current_device())

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu", self.get_current_device())

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., NoReturn]:
        return self.get_empty_cache_for_benchmark

    def get_empty_cache_for_benchmark(self, *args: object, **kwargs: object) -> NoReturn:
        raise program.not_modelled("the time that a Triton kernel takes (`do_bench`)")


class Compiler:
    """What Triton's list of back ends holds beside the driver."""

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return False
