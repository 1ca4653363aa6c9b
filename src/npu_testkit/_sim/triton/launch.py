"""One launch: bind the arguments as a card's runtime does, hold it to a card's limits, and run each program."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction, TensorWrapper
from triton.runtime.interpreter import TensorHandle

from npu_testkit._base import current_run, settings
from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import machine, queue, usage
from npu_testkit._sim.limits import triton_kernels as limits
from npu_testkit._sim.triton import addresses, program, rewriting, shadow, switches
from npu_testkit._sim.triton.builder import builder, to_tensor
from npu_testkit._sim.triton.compiler import request, verdict
from npu_testkit._sim.triton.language import sub_cores
from npu_testkit._sim.triton.values import TORCH_DTYPES, Value, dtype_for, plain, tensor_of, wrap

__tracebackhide__ = True  # pytest then shows the kernel's own lines

_MOST_PROGRAMS = 65_535
_OPTIONS = frozenset(
    """add_auto_scheduling allow_fp8e4nv allowed_dot_input_precisions arch auto_blockify_size
    auto_tile_and_bind_subblock auto_vectorize_v2_max_fused_ops_num bisheng_options cluster_dims compile_mode
    compile_on_910_95 debug default_dot_input_precision extern_libs force_simt_only force_simt_template
    hfusion_enable_multiple_consumer_fusion inject_barrier_all inject_block_all ir_override kernel_name
    limit_auto_multi_buffer_of_local_buffer limit_auto_multi_buffer_only_for_local_buffer llvm_version
    max_num_imprecise_acc_default maxnreg mix_mode multibuffer num_buffers_warp_spec num_consumer_groups num_ctas
    num_stages num_warps optimize_dynamic_offset optimize_epilogue parallel_mode prevec_max_fused_ops_num
    reg_dec_producer reg_inc_consumer sanitize_overflow set_workspace_multibuffer shared_mem_dynamic_size
    simt_stack_limit stream sync_solver tile_mix_cube_loop tile_mix_vector_loop unit_flag use_bytecode vf_merge_level
    warp_size""".split()
)
_SWITCH_PREFIXES = ("enable_", "disable_")  # each release of Huawei's compiler brings more of these
_one_at_a_time = threading.RLock()


class _Stages(dict[str, str]):
    """`kernel.asm`. Only the first stage can be had without a card, and it is made when it is asked for."""

    def __init__(self, make_ttir: Callable[[], str]) -> None:
        self._make_ttir = make_ttir

    def __missing__(self, stage: str) -> str:
        if stage != "ttir":
            raise KeyError(f"The simulator makes no binary, so a kernel's `asm` has only 'ttir', and no {stage!r}")
        return self.setdefault(stage, self._make_ttir())


class InterpretedKernel:
    """What a launch or a warm-up returns in place of a compiled kernel. It can be launched again, as that can."""

    def __init__(self, kernel: JITFunction, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        constants = {param.name: arguments[param.name] for param in kernel.params if param.is_constexpr}
        self.name, self._kernel, self._fixed = kernel.__name__, kernel, constants | dict(options)
        self.asm = _Stages(functools.partial(verdict.ttir, kernel, request.without_tensors(arguments), options))

    def _init_handles(self) -> None:
        """There is no binary to load."""

    def __getitem__(self, grid: Any) -> Callable[..., InterpretedKernel]:
        def launch(*args: Any, stream: object = None) -> InterpretedKernel:
            names = self._kernel.arg_names
            if len(args) < len(names):  # before Triton 3.3 the constants are left out
                names = [name for name in names if name not in self._fixed]
            return run(self._kernel, grid=grid, **dict(zip(names, args, strict=True)) | self._fixed)

        return launch

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The simulator makes no binary, so a launched Triton kernel has no `{name}`")


def run(launched: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> InterpretedKernel:
    kernel = rewriting.jit_function(launched)
    for hook in getattr(launched, "pre_run_hooks", ()):
        hook(*args, **kwargs)
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in kernel.arg_names}
    for name in options:
        if name not in _OPTIONS and not name.startswith(_SWITCH_PREFIXES):
            raise KeyError(f"{name} is unrecognised: it is no parameter of {kernel.__name__}, and no launch option")
    bound = kernel.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    if not warmup:
        sizes = _grid_sizes(kernel, grid(dict(bound.arguments)) if callable(grid) else grid)
        cards = {each.device.index for each in tensors_in(bound.args) if each.device.type == "npu" and each.numel()}
        limits.check(limits.LAUNCH, programs=math.prod(sizes), other_cards=cards - {machine.chosen.card})
        constants = [plain(bound.arguments[param.name]) for param in kernel.params if param.is_constexpr]
        for seen in switches.current.watchers:
            seen.kernels.add(kernel.__name__)
            seen.programs = max(seen.programs, math.prod(sizes))
            seen.blocks.update(each for each in constants if type(each) is int and each > 1)
    if switches.current.dry != "grid":
        verdict.require_fit(kernel, bound.arguments, options)
    if not warmup and switches.current.dry != "grid":
        # TRITON_INTERPRET=1 is how Triton is asked to run on CPU tensors.
        devices = ("npu",) if launched is kernel else ("npu", "cpu")
        arguments = tuple(map(_with_tensors, bound.arguments.values()))
        interpret = functools.partial(_interpret, kernel, sizes, devices)
        queue.submit(
            queue.Work(kernel.__name__, interpret, arguments, {}, tensors_in(arguments), notes_its_accesses=True)
        )
    return InterpretedKernel(kernel, bound.arguments, options)


def call_from_kernel(callee: Any, /, *args: Value, **kwargs: Value) -> Value:
    if not program.current.kernel:
        raise RuntimeError("Cannot call @triton.jit'd outside of the scope of a kernel")
    return rewriting.python_function(rewriting.jit_function(callee))(*args, **kwargs)


def _grid_sizes(kernel: JITFunction, grid: Any) -> tuple[int, ...]:
    sizes = tuple(operator.index(plain(size)) for size in grid)
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"The grid of {kernel.__name__} is {sizes}; it must be one to three sizes, none negative")
    if math.prod(sizes) > _MOST_PROGRAMS and settings.read("TRITON_ALL_BLOCKS_PARALLEL") not in ("1", "true"):
        raise switches.GridError(
            f"grid should be less than 65536: {kernel.__name__} was launched with the grid {sizes}, which is "
            f"{math.prod(sizes)} programs, and a card runs at most {_MOST_PROGRAMS}. Give each program a loop over "
            "several blocks, or set TRITON_ALL_BLOCKS_PARALLEL=1."
        )
    return sizes + (1,) * (3 - len(sizes))


def _with_tensors(value: Any) -> Any:
    """A pointer argument needs only `data_ptr()` and `dtype`. Find the device's memory behind one that is no tensor."""
    if isinstance(value, torch.Tensor | TensorWrapper) or not hasattr(value, "data_ptr"):
        return value
    from npu_testkit._sim import memory

    address = value.data_ptr()
    for held in usage.live():
        if 0 <= (first := address - held.host.data_ptr()) < held.host.nbytes():
            rest = torch.uint8, (held.host.nbytes() - first,), (1,), first
            return TensorWrapper(memory.device_view(memory.storage_of(held), rest), value.dtype)
    if address and not switches.current.dry:
        raise ValueError(f"A {type(value).__name__} given to a Triton kernel points into no tensor on the device")
    return TensorWrapper(torch.empty(0, dtype=torch.uint8, device="npu"), value.dtype)


def _programs(grid: tuple[int, ...]) -> Iterable[tuple[int, ...]]:
    """A dry run takes the corners of the grid, where offsets are largest."""
    if switches.current.dry:
        return itertools.product(*(sorted({0, size - 1}) if size else () for size in grid))
    return itertools.product(*(range(size)[:: -1 if switches.current.reverse else 1] for size in grid))


def _interpret(kernel: JITFunction, grid: tuple[int, ...], devices: tuple[str, ...], *arguments: Any) -> None:
    function: Callable[..., Value] = rewriting.python_function(kernel)
    with _one_at_a_time, np.errstate(all="ignore"):
        try:
            program.current.kernel, program.current.grid = kernel.__name__, grid
            program.current.is_dry = bool(switches.current.dry)
            values = [
                plain(value) if param.is_constexpr else _argument(param.name, value, param.annotation, devices)
                for param, value in zip(kernel.params, arguments, strict=True)
            ]
            tally = "Triton kernels in a dry run" if program.current.is_dry else "Triton kernels interpreted"
            current_run.tally(tally, verdict.full_name(kernel))
            builder.set_grid_dim(*grid)
            for program.current.id in _programs(grid):
                builder.set_grid_idx(*program.current.id)
                program.current.rounds = 0
                sub_cores.run(lambda: function(*values))
                shadow.end_program()
            sub_cores.finish_launch()
            addresses.note_accesses()
        finally:
            program.current.kernel = ""
            sub_cores.clear()
            addresses.clear()


def _argument(name: str, value: Any, annotation: str, devices: tuple[str, ...]) -> Value:
    if isinstance(value, torch.Tensor | TensorWrapper):
        tensor = value if isinstance(value, torch.Tensor) else value.base
        if tensor.device.type not in devices and tensor.data_ptr() and not tensor.is_pinned():
            raise ValueError(
                f"Pointer argument `{name}` of {program.current.kernel} cannot be accessed from Triton (cpu tensor?): "
                f"it is on {tensor.device}. In a parity check, give the CPU's version of the kernel as reference=."
            )
        first = int(tensor.storage_offset()) * tensor.itemsize if tensor.numel() else 0
        pointer = addresses.add(f"`{name}`", tensor.untyped_storage(), first, tensor)
        return wrap(TensorHandle(np.array([pointer], np.uint64), _pointer_type(value.dtype)), block=False)
    if isinstance(value, tuple):
        items = [_argument(f"{name}[{i}]", item, "", devices) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, int | float):
        return tensor_of(np.array(value), _scalar_type(value, annotation))
    if value is None or isinstance(value, tl.constexpr | str | tl.dtype | JITFunction):
        return plain(value)
    raise TypeError(f"`{name}` of {program.current.kernel} is a {type(value).__name__}, which Triton cannot pass")


@functools.cache
def _pointer_type(element: torch.dtype | tl.dtype) -> tl.pointer_type:
    return tl.pointer_type(element if isinstance(element, tl.dtype) else dtype_for(element))


@functools.cache
def _declared_type(annotation: str) -> object:
    name = re.sub(r"^(u?)i?(?=\d)", r"\1int", annotation.rpartition(".")[2])  # "i64" and "tl.int64" are both int64
    return tl.dtype(name) if name in TORCH_DTYPES else getattr(tl, name, None)


def _scalar_type(value: float, annotation: str) -> tl.dtype:
    if isinstance(declared := _declared_type(annotation), tl.dtype):
        return declared
    if isinstance(value, float):
        return tl.float32
    return tl.int64 if 2**31 <= value < 2**32 else to_tensor(value).dtype
