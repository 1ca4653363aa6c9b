"""Device tensors without values, for a dry run. Their host storage is on the meta device, and takes no memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._sim import machine
from npu_testkit._sim.triton import switches

NO_VALUES = "This tensor comes from npu_testkit.sim.dry_run(), which computes nothing, so it has no values to read"
_NOWHERE = 1 << 62  # above every real address
_addresses = itertools.cycle(range(_NOWHERE, _NOWHERE + (1 << 60), 1 << 46))


def refuse(storage: torch.UntypedStorage) -> None:
    if storage.data_ptr() >= _NOWHERE:
        raise RuntimeError(NO_VALUES)


def mark_written(storage: torch.UntypedStorage, what: str) -> None:
    if storage.nbytes() and storage.data_ptr() < _NOWHERE:
        raise RuntimeError(
            f"A dry run writes to {what}, which was made before it began and would keep its old values. "
            "Make that tensor inside the `with` block."
        )


def _on_meta(tensor: Tensor) -> Tensor:
    if tensor.is_cpu and not tensor.dim():
        return tensor
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
    bare = torch.empty(0, dtype=tensor.dtype, device="meta")
    return bare.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class _ShapesOnly(TorchDispatchMode):
    """Works out the device's results on meta tensors. What gives values to the host goes to the device as it is."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from npu_testkit._sim import memory
        from npu_testkit._sim.signature import Signature

        kwargs = kwargs or {}
        operands = tensors_in(args, kwargs)
        asked = kwargs.get("device")
        devices = [each for each in (asked, *(tensor.device for tensor in operands)) if each and each.type == "npu"]
        if (
            not devices
            or (asked and asked.type != "npu")
            or operator.is_view
            or torch.Tag.inplace_view in operator.tags
        ):
            return operator(*args, **kwargs)
        signature = Signature(operator)
        written = tensors_in(*map(signature.bind(args, kwargs).get, signature.written))
        if not signature.moves_data and "empty" not in signature.name and "new_" not in signature.name:
            return operator(*args, **kwargs)
        if any(tensor.is_cpu for tensor in written):
            return operator(*args, **kwargs)
        for tensor in written:
            mark_written(tensor.untyped_storage(), f"an operand of {signature.name}")
        metas = {id(tensor): _on_meta(tensor) for tensor in operands}
        originals = {id(metas[id(tensor)]): tensor for tensor in operands}
        meta_args, options = map_tensors(lambda tensor: metas[id(tensor)], (args, kwargs))
        options |= {name: value for name, value in (("device", "meta"), ("generator", None)) if name in options}
        try:
            results = operator(*meta_args, **options)
        except (NotImplementedError, RuntimeError):
            if not signature.depends_on_values and operator is not torch.ops.aten.index.Tensor:
                raise
            return operator(*args, **kwargs)

        def on_device(result: Tensor) -> Tensor:
            if id(result) in originals:
                return originals[id(result)]
            held = memory.Memory(machine.card_of(devices[0]), result.untyped_storage(), memory.geometry_of(result))
            return memory.device_view(memory.storage_of(held, next(_addresses)), held.geometry)

        return map_tensors(on_device, results)


@contextlib.contextmanager
def running(checks: str) -> Iterator[None]:
    shapes_only = _ShapesOnly()  # type: ignore[no-untyped-call]
    with switches.switched(dry=checks), torch.autograd.set_multithreading_enabled(False), shapes_only:
        yield
