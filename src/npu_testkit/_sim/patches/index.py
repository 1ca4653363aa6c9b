"""The one list of what the simulator replaces in torch. A test fails if it replaces an attribute that is not here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from npu_testkit._sim.distributed import backend as hccl
from npu_testkit._sim.limits import guard
from npu_testkit._sim.package import compiling, sharing
from npu_testkit._sim.patches import (
    accelerator,
    autocast,
    backward,
    classes,
    current_card,
    flex_attention,
    modules,
    printing,
    serialization,
    storages,
)
from npu_testkit._sim.rules import foreach
from npu_testkit._sim.unsafe import pinning, signals


@dataclass(frozen=True)
class Patch:
    """One change to torch. The module of `install` says why it is needed.

    Attributes:
        install: Makes the change, once the device and its kernels exist.
        replaces: Attributes by their dotted names, and kernels as "operator@dispatch key". `*` matches any text.
    """

    install: Callable[[], None]
    replaces: str


PATCHES = (
    Patch(
        accelerator.install, "torch._C._accelerator_* torch._C._scatter torch._C._gather torch._C._broadcast_coalesced"
    ),
    Patch(autocast.install, "aten::*@AutocastPrivateUse1"),
    Patch(backward.install, "torch.autograd.Variable._execution_engine"),
    Patch(compiling.install, "torch.compile torch._TorchCompileInductorWrapper.__call__"),
    Patch(current_card.install, "aten::to.device@* aten::to.dtype_layout@*"),
    Patch(classes.install, "torch.Generator torch.Stream torch.Event"),
    Patch(flex_attention.install, "torch.nn.attention.flex_attention._validate_device"),
    Patch(
        hccl.install,
        """c10d::*@PrivateUse1 torch.distributed.is_hccl_available torch.distributed.TCPStore.__init__
        torch.distributed.*Options.reduceOp torch.distributed.ProcessGroup.shutdown torch.distributed.ProcessGroup.abort
        torch.distributed.ProcessGroup._*_coalescing torch.distributed.gather""",
    ),
    Patch(
        guard.install,
        """aten::matmul@* aten::scaled_dot_product_attention@* aten::repeat_interleave.self_*@* aten::inverse*@*
        aten::slogdet@* aten::linalg_cholesky*@* aten::fft_*fftshift@*""",
    ),
    Patch(foreach.install, "aten::_foreach_addc*@PrivateUse1 aten::_foreach_sub*@PrivateUse1"),
    Patch(modules.install, "torch.nn.Module.to torch.nn.Module.npu torch.nn.Module.cast_weight"),
    Patch(
        pinning.install,
        "aten::_pin_memory@CPU aten::is_pinned@CPU at::PrivateUse1HooksInterface::getPinnedMemoryAllocator",
    ),
    Patch(printing.install, "torch._tensor_str._tensor_str"),
    Patch(serialization.install, "torch.Tensor._reduce_ex_internal torch._utils.[gs]et_tensor_metadata"),
    Patch(sharing.install, "torch.multiprocessing.reductions.reduce_tensor"),
    Patch(signals.install, "_signal.signal _signal.getsignal"),
    Patch(
        storages.install,
        """torch.UntypedStorage.__new__ torch.UntypedStorage.new torch.UntypedStorage.clone torch.UntypedStorage.resiz*
        torch.UntypedStorage._byteswap torch.UntypedStorage._write_file torch.UntypedStorage._set_from_file""",
    ),
)
