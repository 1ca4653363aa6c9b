"""`torch_npu.profiler`, on torch's profiler. It measures the simulator on the CPU, and says so in what it writes."""

from __future__ import annotations

import enum
import os
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profiler as host

from npu_testkit._sim import state

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "_KinetoProfile",
    "profile",
    "schedule",
    "supported_activities",
    "supported_ai_core_metrics",
    "supported_export_type",
    "supported_profiler_level",
    "tensorboard_trace_handler",
]

NOTICE = "SIMULATED npu: these times are the CPU's, and say nothing about Ascend hardware"


class ProfilerAction(enum.Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


class ProfilerActivity(enum.Enum):
    CPU = 0
    NPU = 1


class ProfilerLevel:
    Level0, Level1, Level2, Level_none = "Level0", "Level1", "Level2", "Level_none"


class AiCMetrics:
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType:
    Db, Text = "db", "text"


class HostSystem:
    CPU, DISK, MEM, NETWORK, NUMA, OSRT = "cpu", "disk", "mem", "network", "numa", "osrt"


def _values(constants: type) -> set[str]:
    return {value for name, value in vars(constants).items() if not name.startswith("_")}


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def supported_ai_core_metrics() -> set[str]:
    return _values(AiCMetrics)


def supported_export_type() -> set[str]:
    return _values(ExportType)


def supported_profiler_level() -> set[str]:
    return _values(ProfilerLevel)


class _ExperimentalConfig:
    """torch_npu's options for a card's counters. The simulator has none, so they change nothing."""

    def __init__(
        self,
        profiler_level: str = ProfilerLevel.Level0,
        aic_metrics: str = AiCMetrics.PipeUtilization,
        l2_cache: bool = False,
        msprof_tx: bool = False,
        mstx: bool = False,
        data_simplification: bool = True,
        record_op_args: bool = False,
        op_attr: bool = False,
        gc_detect_threshold: float | None = None,
        export_type: str | list[str] = ExportType.Text,
        host_sys: list[str] | None = None,
        mstx_domain_include: list[str] | None = None,
        mstx_domain_exclude: list[str] | None = None,
        sys_io: bool = False,
        sys_interconnection: bool = False,
    ) -> None:
        pass


def schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    """Follow torch's schedule. As in torch_npu, a count that is not valid becomes the least one that is."""
    counts = {"wait": wait, "active": active, "warmup": warmup, "repeat": repeat, "skip_first": skip_first}
    valid = {name: max(count if isinstance(count, int) else 0, int(name == "active")) for name, count in counts.items()}
    action_at = host.schedule(skip_first_wait=skip_first_wait, **valid)
    return lambda step: ProfilerAction[action_at(step).name]


class _KinetoProfile:
    """Records operators on the CPU, whichever activities are asked for.

    It holds torch's profiler and is none, because torch_npu's lacks much of that, such as `key_averages`.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
    ) -> None:
        self._open(record_shapes, profile_memory, with_stack, with_flops, with_modules)

    def _open(self, *switches: bool, **options: Any) -> None:
        names = "record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules"
        options.update(zip(names, map(bool, switches), strict=True))
        self._host = host.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options)
        self._host.preset_metadata_json("npu_testkit", f'"{NOTICE}"')

    def start(self) -> None:
        state.warn_once(f"torch_npu.profiler: {NOTICE}")
        self._host.start()

    def stop(self) -> None:
        self._host.stop()

    def add_metadata(self, key: str, value: str) -> None:
        self._host.add_metadata(key, value)

    def add_metadata_json(self, key: str, value: str) -> None:
        self._host.add_metadata_json(key, value)

    def export_chrome_trace(self, output_path: str) -> None:
        self._host.export_chrome_trace(output_path)

    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        self._host.export_stacks(output_path)

    def export_memory_timeline(self, output_path: str, device: str | None = None) -> None:
        self._host.export_memory_timeline(output_path, "cpu")


class profile(_KinetoProfile):
    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        execution_trace_observer: Any = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        options = {"execution_trace_observer": execution_trace_observer}
        if callable(schedule):
            options["schedule"] = lambda step: host.ProfilerAction[schedule(step).name]
        if callable(on_trace_ready):
            options["on_trace_ready"] = lambda _: on_trace_ready(self)
        self._open(record_shapes, profile_memory, with_stack, with_flops, with_modules, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "step_num":
            return self._host.step_num
        if name == "current_action":
            return ProfilerAction[self._host.current_action.name]
        raise AttributeError(
            f"the simulated torch_npu.profiler.profile has no {name!r}; torch's has more than a card's"
        )

    def step(self) -> None:
        self._host.step()

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[[profile], None]:
    """Return a handler that writes each trace where torch_npu writes its timeline."""

    def write(profiler: profile) -> None:
        root = dir_name or Path(os.environ.get("ASCEND_WORK_PATH", ""), "profiling_data")
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        folder = Path(root, f"{worker}_{time.time_ns()}_simulated_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        profiler.export_chrome_trace(str(folder / "trace_view.json"))

    return write


def analyse(
    profiler_path: str, max_process_number: int = (os.cpu_count() or 0) // 2, export_type: object = None
) -> None:
    """A simulated trace is complete when it is written. A card's raw data needs CANN."""
    root = Path(profiler_path)
    if not any(path.name.endswith("_simulated_ascend_pt") for path in (root, *root.glob("*"))):
        raise RuntimeError(f"{profiler_path} holds no simulated trace, and the simulator cannot analyse a card's data")
