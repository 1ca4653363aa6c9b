"""The private names of torch that the checks and the simulator need. A torch that lacks one is refused."""

from __future__ import annotations

import functools
import pkgutil

import torch

from npu_testkit._base.errors import DeviceError

_NATIVE = """
    DisableTorchFunction _DisableAutocast _ExcludeDispatchKeyGuard _ForceDispatchKeyGuard _IncludeDispatchKeyGuard
    _InferenceMode _autograd._get_sequence_nr _current_autograd_node _current_graph_task_id
    _dispatch_key_for_device _dispatch_key_parse _dispatch_tls_is_dispatch_key_excluded
    _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set _get_mkldnn_enabled _get_obj_in_tls
    _get_privateuse1_backend_name _is_key_in_tls _len_torch_dispatch_stack _len_torch_function_stack
    _parse_dispatch_key _pop_torch_function_stack _set_deterministic_algorithms _set_mkldnn_enabled
    _stash_obj_in_tls"""
_NATIVE_FOR_THE_SIMULATOR = """
    _AutoDispatchBelowAutograd _DisableFuncTorch _DisableTorchDispatch _ImperativeEngine
    _SetExcludeDispatchKeyGuard _TorchDispatchModeKey _VariableFunctions _acc.DeviceGuard
    _acc.create_empty_tensor _acc.register_python_privateuseone_device_guard
    _acc.register_python_privateuseone_hook _construct_storage_from_data_pointer _disabled_torch_function_impl
    _dispatch_get_registrations_for_dispatch_key _dispatch_has_kernel_for_dispatch_key _dispatch_keys
    _distributed_c10d._make_nccl_premul_sum _dynamo.eval_frame._FrameExecStrategy
    _dynamo.eval_frame.set_code_exec_strategy _from_dlpack _get_dispatch_mode _get_schema _has_storage
    _is_any_autocast_enabled _jit_get_schemas_for_operator _set_conj _set_neg _should_allow_numbers_as_tensors
    _to_dlpack"""

NAMES = (
    *(f"torch._C:{name}" for name in _NATIVE.split()),
    *(f"torch.utils._python_dispatch:{name}" for name in ("TorchDispatchMode", "_disable_current_modes", "_pop_mode")),
    *(f"torch:Tensor.{name}" for name in ("_base", "_is_zerotensor", "_post_accumulate_grad_hooks", "_version")),
    "torch.nn:Module._call_impl",
    "torch.nn:Module._compiled_call_impl",
    "torch.utils._pytree:tree_map",
)
SIMULATORS = (
    *(f"torch._C:{name}" for name in _NATIVE_FOR_THE_SIMULATOR.split()),
    *(f"torch:{name}" for name in ("Tensor._reduce_ex_internal", "_register_device_module", "_ops._OpNamespace")),
    *(f"torch._utils:{name}" for name in ("get_tensor_metadata", "set_tensor_metadata")),
    *(f"torch._prims_common:{name}" for name in ("make_contiguous_strides_for", "suggest_memory_format")),
    "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "torch.utils._device:_device_constructors",
    "torch.utils.backend_registration:_DummyPrivateUse1Hook",
)


@functools.cache
def require(*, simulator: bool = False) -> None:
    name = ""
    try:
        for name in SIMULATORS if simulator else NAMES:
            pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise DeviceError(
            f"npu-testkit needs {name.replace(':', '.')}, which torch {torch.__version__} lacks; "
            "install a newer npu-testkit or an older torch"
        ) from error
