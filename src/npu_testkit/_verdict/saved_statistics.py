"""The statistics that torch's norm operators save for their backward pass, whose form torch leaves to each device.

The CPU returns them in the input's dtype, and empty for a batch norm in eval mode. Accelerators return them in fp32.
"""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._base.operators import SAVING_STATISTICS
from npu_testkit._execution.interception import Interceptor, Proceed, family
from npu_testkit._execution.record import Record
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import Setting
from npu_testkit._verdict.reference import Reference


def conform_statistics(record: Record, reference: Reference) -> None:
    """Give the device's saved statistics the CPU's form, where the function returns them as they are."""
    if reference.case.is_recorded or not reference.has_native:
        return
    statistics: list[torch.Tensor] = []

    def collect(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result, name = proceed(*args, **kwargs), family(operator)
        if name.lstrip("_").startswith(SAVING_STATISTICS) and "backward" not in name:
            statistics.extend(result[1:])
        return result

    run = Run(reference.case, Setting(context=lambda: Interceptor(collect)), on_device=False)
    run.forward()
    for path, output in run.outputs.items():
        if path in record.results and any(output is tensor for tensor in statistics):
            if not output.numel():
                record.results[path] = output.detach()
            elif record.results[path].dtype == torch.float32:
                record.results[path] = record.results[path].to(output.dtype)
