"""The statistics that torch's norm operators save for their backward pass, whose form torch leaves to each device.

The CPU returns them in the input's dtype, and empty for a batch norm in eval mode. Accelerators return them in fp32.
"""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._execution.interception import Interceptor, base_name
from npu_testkit._execution.running import Run, Setting
from npu_testkit._verdict.reference import Reference

_NORMS = ("native_layer_norm", "native_group_norm", "native_batch_norm", "batch_norm_with_update")


class _Statistics(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        name = base_name(operator)
        if name.lstrip("_").startswith(_NORMS) and "backward" not in name:
            self.tensors += result[1:]
        return result


def conform_statistics(run: Run, reference: Reference) -> None:
    """Give the device's saved statistics the CPU's form, where the function returns them as they are."""
    if reference.case.is_recorded or not reference.has_native:
        return
    found = _Statistics()
    outputs = Run(reference.case, Setting(context=lambda: found), on_device=False).output_tensors()
    for path, output in outputs.items():
        if path in run.results and any(output is tensor for tensor in found.tensors):
            if not output.numel():
                run.results[path] = output.detach()
            elif run.results[path].dtype == torch.float32:
                run.results[path] = run.results[path].to(output.dtype)
