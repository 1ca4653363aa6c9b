"""The private names of torch that the checks need. A torch that lacks one is refused at the start, by its name."""

from __future__ import annotations

import functools
import pkgutil

import torch

from npu_testkit._base.errors import DeviceError

NAMES = (
    *(
        f"torch._C:{name}"
        for name in """DisableTorchFunction _DisableAutocast _ForceDispatchKeyGuard _autograd._get_sequence_nr
        _current_autograd_node _current_graph_task_id _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set
        _get_obj_in_tls _is_key_in_tls _len_torch_dispatch_stack _len_torch_function_stack _pop_torch_function_stack
        _set_deterministic_algorithms _stash_obj_in_tls""".split()
    ),
    *(f"torch.utils._python_dispatch:{name}" for name in ("TorchDispatchMode", "_disable_current_modes", "_pop_mode")),
    *(f"torch:Tensor.{name}" for name in ("_base", "_is_zerotensor", "_post_accumulate_grad_hooks", "_version")),
    "torch.nn:Module._call_impl",
    "torch.nn:Module._compiled_call_impl",
    "torch.utils._pytree:tree_map",
)


@functools.cache
def require() -> None:
    name = ""
    try:
        for name in NAMES:
            pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise DeviceError(
            f"npu-testkit needs {name.replace(':', '.')}, which torch {torch.__version__} lacks; "
            "install a newer npu-testkit or an older torch"
        ) from error
