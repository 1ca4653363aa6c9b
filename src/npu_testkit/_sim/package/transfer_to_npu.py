"""`torch_npu.contrib.transfer_to_npu`: importing it sends a program's CUDA calls to the npu, for the whole process.

The helpers have torch_npu's names, because ports call them on functions of their own.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from npu_testkit._sim.package import profiler

__all__ = [
    "_del_nccl_device_backend_map",
    "_replace_cuda_to_npu_in_dict",
    "_wrapper_cuda",
    "_wrapper_hccl",
    "_wrapper_libraries_func",
    "_wrapper_profiler",
]

Function = Callable[..., Any]

# Only these are redirected on a card. Any other function that is given "cuda" fails there, so it must here too.
_TAKE_A_DEVICE = {
    "torch": """arange as_tensor bartlett_window blackman_window empty empty_like empty_quantized empty_strided eye
        from_file frombuffer full full_like get_device_module hamming_window hann_window kaiser_window linspace load
        logspace normal ones ones_like rand rand_like randint randint_like randn randn_like randperm range
        scalar_tensor set_default_device sparse_compressed_tensor sparse_coo_tensor sparse_csr_tensor tensor
        tril_indices triu_indices zeros zeros_like""",
    "torch:Tensor": "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory to",
    "torch:UntypedStorage": "__new__",
    "torch.amp:autocast": "__init__",
    "torch.autograd.profiler_util:Kernel": "__new__",
    "torch.cuda": """caching_allocator_alloc can_device_access_peer current_stream default_stream
        get_device_capability get_device_name get_device_properties max_memory_allocated max_memory_reserved
        mem_get_info memory_allocated memory_reserved memory_stats memory_summary reset_max_memory_allocated
        reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction synchronize
        utilization""",
    "torch.cuda:device": "__init__",
    "torch.cuda.memory": "_record_memory_history _snapshot",
    "torch.distributed": "init_process_group",
    "torch.distributed:ProcessGroup": "_get_backend",
    "torch.distributed.device_mesh": "init_device_mesh",
    "torch.distributed.device_mesh:DeviceMesh": "__init__",
    "torch.distributed.fsdp:FullyShardedDataParallel": "__init__",
    "torch.distributed.pipelining:PipelineStage": "__init__",
    "torch.fft": "fftfreq rfftfreq",
    "torch.nn:Module": "to to_empty",
    "torch.nn.parallel:DistributedDataParallel": "__init__",
    "torch.utils._device:DeviceContext": "__init__",
    "torch.utils.cpp_extension": "include_paths",
}
_DEVICE_KEYWORDS = ("device", "device_id", "device_type", "map_location")
# Libraries that support the npu by themselves must still learn, in these functions, that there is no CUDA.
_ASK_FOR_REAL_CUDA = {
    "torch.utils._triton": "_interface_has_triton",
    "transformers.training_args:TrainingArguments": "__post_init__",
    "transformers.trainer:Trainer": "_load_rng_state _save_rng_state",
    "transformers.trainer_utils:TrainerMemoryTracker": "start",
    "transformers.utils.import_utils": """is_bitsandbytes_available is_causal_conv1d_available is_flash_attn_2_available
        is_mamba_ssm_available is_torch_bf16_gpu_available is_torch_cuda_available is_torch_tf32_available""",
    "accelerate.launchers": "notebook_launcher",
    "accelerate.state:PartialState": "_prepare_backend",
    "accelerate.utils.environment": "override_numa_affinity",
    "accelerate.utils.imports": "is_cuda_available",
    "accelerate.utils.modeling": "get_max_memory",
    "peft.utils.other": "infer_device",
    "trl.trainer.utils": "get_kbit_device_map",
}
_real_cuda_is_available = torch.cuda.is_available


def _redirected(value: Any, *, int_is_card: bool = False) -> Any:
    if isinstance(value, str):
        return value.replace("cuda", "npu")
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, dict):
        return _replace_cuda_to_npu_in_dict(value)
    return f"npu:{value}" if int_is_card and type(value) is int else value


def _replace_cuda_to_npu_in_dict(device_dict: dict[Any, Any]) -> dict[Any, Any]:
    def renamed(item: Any) -> Any:
        return _redirected(item) if isinstance(item, str) else item

    return {renamed(key): renamed(value) for key, value in device_dict.items()}


def _wrapper_cuda(fn: Function) -> Function:
    int_is_card = fn.__name__ in ("to", "to_empty")

    @functools.wraps(fn)
    def on_npu(*args: Any, **kwargs: Any) -> Any:
        for name in _DEVICE_KEYWORDS:
            if name in kwargs:
                kwargs[name] = _redirected(kwargs[name], int_is_card=True)
        if isinstance(cards := kwargs.get("device_ids"), list | tuple):
            kwargs["device_ids"] = type(cards)(map(_redirected, cards))
        return fn(*[_redirected(value, int_is_card=int_is_card) for value in args], **kwargs)

    return on_npu


def _wrapper_hccl(fn: Function) -> Function:
    def renamed(backend: Any) -> Any:
        return _redirected(backend).replace("nccl", "hccl") if isinstance(backend, str) else backend

    @functools.wraps(fn)
    def with_hccl(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = renamed(kwargs["backend"])
        return fn(*map(renamed, args), **kwargs)

    return with_hccl


def _wrapper_profiler(fn: Function) -> Function:
    @functools.wraps(fn, updated=())
    def profiling(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("experimental_config"), profiler._ExperimentalConfig | None):
            logging.warning("transfer_to_npu drops the profiler's experimental_config, which is one for CUDA")
            del kwargs["experimental_config"]
        return fn(*args, **kwargs)

    return profiling


def _wrapper_libraries_func(fn: Function) -> Function:
    @functools.wraps(fn)
    def seeing_real_cuda(*args: Any, **kwargs: Any) -> Any:
        before, torch.cuda.is_available = torch.cuda.is_available, _real_cuda_is_available
        try:
            return fn(*args, **kwargs)
        finally:
            torch.cuda.is_available = before

    return seeing_real_cuda


def _del_nccl_device_backend_map() -> None:
    getattr(torch.distributed.Backend, "default_device_backend_map", {}).pop("cuda", None)


def _redirecting_class(base: Any) -> Any:
    """Return a class that makes instances of `base`, and that they count as instances of."""

    class Redirecting(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, base) if cls is redirecting else type.__instancecheck__(cls, instance)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _wrapper_cuda(base if cls is redirecting else super().__call__)(*args, **kwargs)

    redirecting = Redirecting(base.__name__, (base,), {"__module__": "torch"})
    return redirecting


def _wrap_all(places: Mapping[str, str], wrap: Callable[[Function], Function]) -> None:
    for place, names in places.items():
        try:
            owner = pkgutil.resolve_name(place)
        except (ImportError, AttributeError):
            continue  # an optional library, or another version of it
        for name in names.split():
            if hasattr(owner, name):
                setattr(owner, name, wrap(getattr(owner, name)))


def _public(module: ModuleType) -> dict[str, Any]:
    members = vars(module).items()
    return {name: value for name, value in members if not name.startswith("_") and not isinstance(value, ModuleType)}


def _replace_torch_cuda(npu: Any) -> None:
    # torch passes its own classes to isinstance, so only a class may take the place of one.
    classes = {name for name, value in vars(torch.cuda).items() if isinstance(value, type)}
    members = {name: value for name, value in _public(npu).items() if isinstance(value, type) or name not in classes}
    vars(torch.cuda).update(members, DoubleTensor=npu.FloatTensor, CUDAGraph=npu.NPUGraph)
    vars(torch.cuda.random).update(_public(npu.random))
    vars(torch.cuda.amp).update(_public(npu.amp))
    for name in ("autocast_mode", "common", "grad_scaler"):
        sys.modules[f"torch.cuda.amp.{name}"] = vars(torch.cuda.amp)[name] = getattr(npu.amp, name)
    for name in ("_dump_snapshot", "_record_memory_history", "_snapshot"):
        setattr(torch.cuda.memory, name, getattr(npu.memory, name))
    vars(torch._utils)["_get_available_device_type"] = lambda: "npu"
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = owner.npu  # type: ignore[method-assign,union-attr]
    for holder in (torch.Tensor, torch.storage.TypedStorage):
        holder.is_cuda = holder.is_npu  # type: ignore[method-assign,union-attr]


def _replace_profiler() -> None:
    names = "ProfilerAction", "schedule", "tensorboard_trace_handler"
    vars(torch.profiler).update({name: getattr(profiler, name) for name in names})
    vars(torch.profiler)["profile"] = _wrapper_profiler(profiler.profile)


def _replace_nccl(hccl: type) -> None:
    _wrap_all({"torch.distributed": "init_process_group"}, _wrapper_hccl)
    _wrap_all({"torch.distributed.distributed_c10d": "_new_group_with_tag"}, _wrapper_hccl)
    distributed = vars(torch.distributed)
    distributed.update(is_nccl_available=distributed["is_hccl_available"], ProcessGroupNCCL=hccl)
    vars(torch.distributed.distributed_c10d)["ProcessGroupNCCL"] = hccl
    _del_nccl_device_backend_map()


@functools.cache
def apply(torch_npu: ModuleType) -> None:
    """Make the replacements, once. They cannot be undone."""
    # These list torch's own functions, or ask for CUDA, on first use and keep the answer.
    for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"):
        importlib.import_module(name)
    torch.utils._device._device_constructors()
    for name, ask in vars(importlib.import_module("torch.utils._triton")).items():
        if name.startswith("has_triton") and not inspect.signature(ask).parameters:
            ask()
    _wrap_all(_ASK_FOR_REAL_CUDA, _wrapper_libraries_func)

    _replace_torch_cuda(torch_npu.npu)
    _wrap_all(_TAKE_A_DEVICE, _wrapper_cuda)
    _replace_profiler()
    vars(torch._C)["_host_emptyCache"] = torch_npu._C._npu_hostEmptyCache
    _replace_nccl(torch_npu._C._distributed_c10d.ProcessGroupHCCL)
    vars(torch).update(Event=_redirecting_class(torch.Event), Generator=_redirecting_class(torch.Generator))
    lazy_methods = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
    lazy_methods[:] = [torch.Tensor.to if method.__name__ == "to" else method for method in lazy_methods]
    vars(torch.jit).update(script=lambda obj, *args, **kwargs: obj, script_method=lambda method: method)

    notice = "transfer_to_npu: CUDA calls now go to the SIMULATED npu, and nccl means hccl"
    warnings.warn(notice, ImportWarning, stacklevel=2)
    warnings.warn("transfer_to_npu turns torch.jit.script and script_method off", RuntimeWarning, stacklevel=2)
