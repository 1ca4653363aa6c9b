"""The module tree of the simulated torch_npu."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from npu_testkit._layout.ids import Format
from npu_testkit._sim import format_api, stand_ins
from npu_testkit._sim.distributed import (
    group,
    operators as operators,  # they list themselves as stand-ins
    torch_npu_api,
)
from npu_testkit._sim.npu import allocator, amp, cards, config, graphs, memory, random, streams, tensor_types, utils
from npu_testkit._sim.operators.support import not_modelled
from npu_testkit._sim.package import contrib, missing, mstx, optim, profiler, sharing, tbe, torchair


def _exports(*pieces: ModuleType) -> dict[str, Any]:
    return {name: getattr(piece, name) for piece in pieces for name in piece.__all__}


def _some(piece: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(piece, name) for name in names.split()}


def _operator(name: str, module: str = "torch_npu") -> Any:
    found = stand_ins.lookup(name, module)
    if found is None:
        raise stand_ins.missing(name)
    return found


def _needing_a_card(module: str, **shapes: Callable[..., object]) -> dict[str, Callable[..., NoReturn]]:
    """Functions that programs import at their start, and call only for a special job. `shapes` give the signatures."""

    def refusing(name: str) -> Callable[..., NoReturn]:
        @functools.wraps(shapes[name], assigned=())
        def function(*args: object, **kwargs: object) -> NoReturn:
            raise not_modelled(f"{module}.{name}, which needs a card")

        return function

    return {name: refusing(name) for name in shapes}


def _explaining(module: ModuleType) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise missing.error(module.__name__, name, vars(module))

    return refuse


def build() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}
    contents: dict[str, dict[str, Any]] = {
        "acl": {},
        "acl.rt": _needing_a_card("acl.rt", memcpy=lambda *_: 0),
        "tbe": {},
        "tbe.common": {},
        "tbe.common.platform": _exports(tbe),
        "torch_npu": {
            **_exports(format_api),
            "Format": Format,
            "unsupported_dtype": [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8],
            "__file__": __file__,
            "__getattr__": _operator,
            "__dir__": lambda: [*vars(modules["torch_npu"]), *stand_ins.names()],
            "__version__": f"{torch.__version__.partition('+')[0]}+simulated",
        },
        "torch_npu._C": {
            **_some(graphs, "_NPUTaskGroupHandle"),
            "_npu_getCurrentRawStream": streams.current_raw_stream,
            "_npu_getCurrentRawStreamNoWait": streams.current_raw_stream,
            "_npu_getOption": config.get_option,
            "_npu_get_soc_version": cards.get_soc_version,
            "_npu_setOption": config.set_native_options,
            "_npu_hostEmptyCache": allocator.host_empty_cache,
            "_weak_ref_tensor": sharing.weak_ref_tensor,
        },
        "torch_npu._C._distributed_c10d": {"ProcessGroupHCCL": group.ProcessGroupHCCL},
        "torch_npu._inductor": {},
        "torch_npu.atb": {"__getattr__": functools.partial(_operator, module="torch_npu.atb")},
        "torch_npu.contrib": {"NpuDropPath": contrib.NpuDropPath},
        "torch_npu.contrib.function": {},
        "torch_npu.contrib.function.npu_functional": {"dropout_with_byte_mask": contrib.dropout_with_byte_mask},
        "torch_npu.contrib.module": {"NpuDropPath": contrib.NpuDropPath},
        "torch_npu.contrib.module.npu_modules": {"DropoutWithByteMask": contrib.DropoutWithByteMask},
        "torch_npu.distributed": _exports(torch_npu_api),
        "torch_npu.distributed.distributed_c10d": _some(torch_npu_api, "is_hccl_available"),
        "torch_npu.multiprocessing": {},
        "torch_npu.multiprocessing.reductions": {"rebuild_npu_tensor": sharing.rebuild_npu_tensor},
        "torch_npu.npu": {
            **_exports(allocator, amp, cards, config, graphs, memory, random, streams),
            **_some(allocator, "ipc_collect"),
            **_some(memory, "mem_get_info"),
            **_some(mstx, "mstx"),
            **_some(random, "_get_rng_state_offset _is_in_bad_fork _set_rng_state_offset default_generators"),
            **_some(utils, "clear_npu_overflow_flag get_npu_overflow_flag"),
            **config.ATTENTION_SWITCHES,
            **tensor_types.TYPES,
        },
        "torch_npu.npu.amp": _some(amp, "GradScaler autocast custom_bwd custom_fwd"),
        "torch_npu.npu.amp.autocast_mode": _some(amp, "autocast custom_bwd custom_fwd"),
        "torch_npu.npu.amp.common": _some(amp, "amp_definitely_not_available"),
        "torch_npu.npu.amp.grad_scaler": _some(amp, "GradScaler"),
        "torch_npu.npu.graphs": _exports(graphs),
        "torch_npu.npu.memory": {
            **_exports(allocator, memory),
            **_some(allocator, "_dump_snapshot _record_memory_history _snapshot"),
        },
        "torch_npu.npu.npu_config": {
            **_some(cards, "get_device_limit"),
            **_some(config, "get_mm_bmm_format_nd is_jit_compile_false set_compile_mode set_mm_bmm_format_nd"),
            **_some(config, "set_option"),
        },
        "torch_npu.npu.random": _exports(random),
        "torch_npu.npu.streams": _some(streams, "Event ExternalEvent Stream"),
        "torch_npu.npu.utils": {
            **_exports(utils),
            **_some(allocator, "ipc_collect"),
            **_some(cards, "_get_device_index current_device device device_of get_soc_version is_bf16_supported"),
            **_some(cards, "set_device synchronize"),
            **_some(streams, "StreamContext current_stream default_stream set_stream stream"),
        },
        "torch_npu.op_plugin": {},
        "torch_npu.op_plugin.atb": {},
        "torch_npu.op_plugin.atb._atb_ops": {"_register_atb_extensions": stand_ins.define_atb_operators},
        "torch_npu.optim": _exports(optim),
        "torch_npu.profiler": _exports(profiler),
        "torch_npu.profiler.dynamic_profile": _needing_a_card(
            "torch_npu.profiler.dynamic_profile", init=lambda path: 0, start=lambda config_path=None: 0, step=lambda: 0
        ),
        "torch_npu.profiler.profiler": {
            **_some(profiler, "ProfilerAction ProfilerActivity _ExperimentalConfig _KinetoProfile analyse profile"),
            **_some(profiler, "supported_activities tensorboard_trace_handler"),
        },
        "torch_npu.utils": _some(utils, "get_cann_version"),
        "torch_npu.utils.collect_env": {"get_cann_version": lambda: utils.get_cann_version()},
        "torchair": torchair.PACKAGE,
        "torchair.configs": {},
        "torchair.configs.compiler_config": torchair.CONFIG,
        "torchair.ge": torchair.GE,
    }
    for name, members in contents.items():
        module = modules[name] = ModuleType(name, f"Simulated {name}, served by npu_testkit.")
        vars(module).update({"__getattr__": _explaining(module), **members})
        parent, _, child = name.rpartition(".")
        if parent and child != "_inductor":  # torch_npu does not import that one itself
            setattr(modules[parent], child, module)
    return modules
