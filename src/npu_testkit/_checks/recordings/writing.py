"""Running a model where it is, and streaming its trace to a folder."""

from __future__ import annotations

import contextlib
import errno
import functools
import shutil
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from tqdm import tqdm

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers import cases
from npu_testkit._checks.layers.names import all_names
from npu_testkit._checks.layers.recorder import Recorder
from npu_testkit._checks.layers.trace import Source, Trace
from npu_testkit._checks.layers.walker import ModelRun, Tensors
from npu_testkit._checks.recordings import document, fingerprint
from npu_testkit._checks.recordings.sharing import SharingRun
from npu_testkit._device.ascend import AscendBackend, real_kind
from npu_testkit._device.backend import Backend
from npu_testkit._device.selection import started_backend
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Call, describe_call
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._storage import folders, trees

_in_words = functools.partial(tqdm.format_sizeof, suffix="B")
_NOTHING = torch.empty(0, device="cpu")


def write(
    model: nn.Module, arguments: Any, path: Path, selected: set[str] | None, *, gradients: bool, seed: int
) -> None:
    device = _device_of(describe_call(model, *arguments))
    names = {"", *(all_names(model) if selected is None else selected)}
    start = fingerprint.take(model, arguments[0], arguments[1], device)
    with preserved_random_state(device) as state, folders.writing(path) as writer:

        def record(arguments: Any) -> Trace:
            call = describe_call(model, *arguments)

            def run(recorder: Recorder) -> Trace:
                torch.clear_autocast_cache()  # it holds casts of the last run's copies
                with contextlib.ExitStack() as undo:
                    sharing = SharingRun(call, None, state.restore, contextlib.nullcontext, undo)
                    return recorder.run(sharing, cases.dtype_of(call))

            with contextlib.closing(Progress("record_layers: estimating", len(list(model.modules())))) as progress:
                estimate = _Estimate(names, progress.tick)
                cases.require_results(run(estimate), "record_layers has nothing to record")
            if selected is not None and len(estimate.trace.calls) == 1:
                raise ValueError("record_layers has nothing to record: the model calls none of these modules")
            _announce(estimate.size, path, device.info)
            with contextlib.closing(Progress("record_layers", estimate.steps)) as progress:
                return run(Recorder(names, progress.tick, seed, writer.add))

        trace = None
        if gradients and (tracked := cases.with_input_gradient(arguments)):
            with contextlib.suppress(RuntimeError, TypeError):  # the model may not be able to differentiate its input
                trace = record(tracked)
        is_tracked, trace = trace is not None, trace or record(arguments)
        contents = {
            "start": start,
            "arguments": _encode_arguments(arguments, lambda tensor: writer.number_of(writer.add(on_host(tensor)))),
            "selected": None if selected is None else sorted(selected),
            "gradients": gradients,
            "input_gradient": is_tracked,
            "random_streams": state.host,
            "trace": document.encode(trace, writer.number_of),  # type: ignore[arg-type]
        }
        writer.commit(document.KIND, document.FORMAT_VERSION, contents)


def _device_of(call: Call) -> Backend:
    """Describe the device that the model is on, without starting or choosing one."""
    device = next((tensor.device for tensor in call.tensors.values() if not tensor.is_cpu), torch.device("cpu"))
    if device.type == "meta":
        raise ValueError("a tensor on the meta device has no values to run with")
    reason = "the model is there"
    if (started := started_backend()) is not None and started.device.type == device.type == "npu":
        return started
    if device.type == "npu":
        if startup := sys.modules.get("npu_testkit._sim.startup"):
            return AscendBackend(startup.start()["torch_npu"], "simulated", device.index, reason)
        return AscendBackend(sys.modules["torch_npu"], real_kind(), device.index, reason)
    module = torch.get_device_module(device.type)
    name = module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
    return Backend(DeviceInfo("other", str(device), name, reason))


def _encode_arguments(arguments: Any, store: Callable[[torch.Tensor], int]) -> dict[str, Any] | None:
    tensors: list[torch.Tensor] = []
    try:
        tree = trees.encode(arguments, tensors, "arguments")
    except TypeError:  # such as a cache. The comparison must then be given the arguments
        return None
    return {"tree": tree, "tensors": [[store(tensor), tensor.requires_grad] for tensor in tensors]}


class _Estimate(Recorder):
    """Makes the forward pass alone, and counts bytes and steps in place of keeping values."""

    def __init__(self, names: Collection[str], tick: Callable[[], None]) -> None:
        super().__init__(names, tick, 0, self._count)
        self.size = self.steps = 0
        self._views: WeakKeyDictionary[torch.UntypedStorage, set[object]] = WeakKeyDictionary()

    def _begin(self, key: tuple[int, str, int], module: nn.Module, inputs: Tensors) -> Any:
        call = super()._begin(key, module, inputs)
        is_trained = call.own_gradients and torch.is_grad_enabled()
        trained = [each for each in module.parameters(recurse=False) if each.requires_grad and is_trained]
        self.size += sum(parameter.nbytes for parameter in trained)
        self.steps += 1 + len(trained) + 2 * torch.is_grad_enabled()
        return call

    def _snapshot(self, tensor: torch.Tensor) -> Source:
        """One module's output is the next one's input, and is written once. So is its gradient, mostly."""
        views, view = self._views.setdefault(tensor.untyped_storage(), set()), (tensor.storage_offset(), tensor.shape)
        self.size += (view not in views) * tensor.nbytes * (1 + tensor.requires_grad)
        views.add(view)
        return _NOTHING

    def _count(self, tensor: torch.Tensor) -> Source:
        self.size += tensor.nbytes
        return _NOTHING

    def _backward(self, run: ModelRun) -> None:
        self._results = {}


def _announce(size: int, path: Path, device: DeviceInfo) -> None:
    where = device.describe() if device.imitates_a_card else f"{device.device} ({device.name})"
    free = shutil.disk_usage(path).free
    if size > free:
        raise OSError(
            errno.ENOSPC,
            f"record_layers would write about {_in_words(size)} to {path}, where {_in_words(free)} are free; "
            "give modules=, gradients=False or a smaller input",
        )
    print(f"record_layers: writing about {_in_words(size)} to {path}, from {where}", file=sys.stderr)
