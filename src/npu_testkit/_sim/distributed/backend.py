"""Making `hccl` a backend of torch.distributed.

A backend written in Python cannot take part in C++ calls, such as those of DistributedDataParallel. So the simulator
replaces the device's kernels of the `c10d` operators, through which every collective passes.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import dispatch, queue, tracing
from npu_testkit._sim.distributed import collectives, loopback, torch_npu_api, work
from npu_testkit._sim.distributed.group import ProcessGroupHCCL, backend_of, create
from npu_testkit._sim.distributed.rules import Reduction
from npu_testkit._sim.npu import graphs, streams
from npu_testkit._sim.operators.support import not_modelled
from npu_testkit._sim.ordering import timelines

_REDUCING_OPTIONS = c10d.AllreduceOptions, c10d.AllreduceCoalescedOptions, c10d.ReduceOptions, c10d.ReduceScatterOptions
_last_chosen = threading.local()


def _noting_the_reduction(original: Any) -> property:
    """A kernel is told the kind of a reduction but not PREMUL_SUM's factor, so that is noted when it is chosen."""

    def choose(options: Any, reduction: Any) -> None:
        original.fset(options, reduction)
        _last_chosen.reduction = Reduction.of(original.fget(options))

    return property(original.fget, choose)


def _reduction(boxed: Any) -> Reduction:
    name = dist.ReduceOp.RedOpType(boxed.op()).name
    return _last_chosen.reduction if name == "PREMUL_SUM" else Reduction(name)


def _kernel(operator: Any, body: Callable[..., Any], other_backends: Any) -> Callable[..., Any]:
    parameters, returns_tensors = operator._schema.arguments, len(operator._schema.returns) == 2

    def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        given = {p.name: args[place] if place < len(args) else p.default_value for place, p in enumerate(parameters)}
        backend = backend_of(dist.ProcessGroup.unbox(given.pop("process_group")))
        if not isinstance(backend, ProcessGroupHCCL):
            return other_backends.call_boxed(keys, *args)
        given.pop("timeout", None)
        if given.pop("config", None):  # newer releases of torch have it
            raise not_modelled("the `config` of a collective")
        if "reduce_op" in given:
            given["reduce_op"] = _reduction(given["reduce_op"])
        if graphs.is_current_stream_capturing():
            if "async_op" not in given:
                raise not_modelled("send and recv in a captured graph")
            given["async_op"] = False  # the next step of a replay does not wait
        call = queue.Work(operator.name(), body, (backend, *given.values()), {}, tensors_in(args[0]))
        call.notes_its_accesses = True
        started = queue.submit(call).boxed()
        if body is collectives.barrier:  # HCCL's also waits for the card
            queue.synchronize("A barrier", streams.timeline_of(None), *timelines.busy())
        return (args[0], started) if returns_tensors else started

    tracing.hide(kernel)
    return kernel


def _backend_in(group: Any) -> ProcessGroupHCCL | None:
    backend = backend_of(group) if any(device.type == "npu" for device in group._device_types) else None
    return backend if isinstance(backend, ProcessGroupHCCL) else None


def _also_releasing(close: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(close)
    def closing(group: Any) -> None:
        close(group)
        if backend := _backend_in(group):
            backend._release()

    return closing


def _served_by_hccl(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(group: Any, device_type: torch.device) -> Any:
        backend = _backend_in(group) if torch.device(device_type).type == "npu" else None
        return getattr(backend, original.__name__)() if backend else original(group, device_type)

    return method


def _with_fewer_options(gather: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gather)
    def gathering(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if "group_dst" in kwargs and getattr(tensor, "is_npu", False):
            raise TypeError("torch_npu replaces gather with a function that has no group_dst; give the rank as dst")
        return gather(tensor, *args, **kwargs)

    return gathering


def install() -> None:
    dist.Backend.register_backend("hccl", create, extended_api=True, devices=["npu"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is replaced
        for name, body in collectives.KERNELS.items():
            operator = getattr(torch.ops.c10d, name).default
            kernel = _kernel(operator, body, torch.library.get_kernel(operator, dispatch.DENSE))
            dispatch.library("c10d").impl(operator, kernel, dispatch.DENSE, with_keyset=True)
    for options in _REDUCING_OPTIONS:
        options.reduceOp = _noting_the_reduction(options.reduceOp)  # type: ignore[assignment]
    for wrap, names in ((_also_releasing, "shutdown abort"), (_served_by_hccl, "_start_coalescing _end_coalescing")):
        for name in names.split():
            setattr(dist.ProcessGroup, name, wrap(getattr(dist.ProcessGroup, name)))
    c10d.TCPStore.__init__ = loopback.listening_on_loopback(c10d.TCPStore.__init__)  # type: ignore[method-assign]
    vars(dist).update(is_hccl_available=torch_npu_api.is_hccl_available, gather=_with_fewer_options(dist.gather))
    queue.waits.append(work.wait_for_all)
