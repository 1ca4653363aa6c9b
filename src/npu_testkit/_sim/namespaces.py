"""The module tree of the simulated torch_npu."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from npu_testkit._layout.ids import Format
from npu_testkit._sim import format_api, stand_ins, state
from npu_testkit._sim.npu import allocator, amp, cards, config, graphs, memory, random, streams, tensor_types, utils

_ABSENT_MODULES = frozenset({"contrib", "distributed", "dynamo", "jit", "onnx", "optim", "profiler"})


def _exports(*pieces: ModuleType) -> dict[str, Any]:
    return {name: getattr(piece, name) for piece in pieces for name in piece.__all__}


def _operator(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _ABSENT_MODULES:
        raise AttributeError(f"the simulator does not model torch_npu.{name}, which needs Ascend hardware")
    found = stand_ins.lookup(name)
    if found is None:
        raise stand_ins.missing(name)
    return found


def build() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}
    contents = {
        "torch_npu": {
            **_exports(format_api),
            "Format": Format,
            "__getattr__": _operator,
            "__dir__": lambda: [*vars(modules["torch_npu"]), *stand_ins.names()],
            "__version__": f"{torch.__version__.partition('+')[0]}+simulated",
        },
        "torch_npu._C": {
            "_npu_getOption": config.get_option,
            "_npu_get_soc_version": lambda: state.chip.soc,
            "_npu_setOption": config.set_option,
        },
        "torch_npu.npu": {
            **_exports(allocator, cards, config, graphs, memory, random, streams, utils),
            **amp.AUTOCAST_STATE,
            **config.ATTENTION_SWITCHES,
            **tensor_types.TYPES,
            "OutOfMemoryError": torch.OutOfMemoryError,
            "get_soc_version": lambda: state.chip.soc,
        },
        "torch_npu.npu._utils": {"_get_device_index": cards._get_device_index},
        "torch_npu.npu.amp": _exports(amp),
        "torch_npu.npu.amp.autocast_mode": _exports(amp),
        "torch_npu.npu.amp.common": {"amp_definitely_not_available": amp.amp_definitely_not_available},
        "torch_npu.npu.amp.grad_scaler": {"GradScaler": amp.GradScaler},
        "torch_npu.npu.graphs": _exports(graphs),
        "torch_npu.npu.memory": _exports(allocator, memory),
        "torch_npu.npu.npu_config": _exports(config),
        "torch_npu.npu.random": _exports(random),
        "torch_npu.npu.streams": _exports(streams),
        "torch_npu.npu.utils": {**_exports(cards, streams, utils), "get_soc_version": lambda: state.chip.soc},
        "torch_npu.utils": {"get_cann_version": utils.get_cann_version},
        "torch_npu.utils.collect_env": {"get_cann_version": utils.get_cann_version},
    }
    for name, members in contents.items():
        module = modules[name] = ModuleType(name, f"Simulated {name}, served by npu_testkit.")
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules
