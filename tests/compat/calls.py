"""Runs the table in calls.txt on whichever torch_npu is imported. checks/wheel_names.py writes the outcomes there."""

import ast
import contextlib
import copy
import gc
import io
import os
import pickle
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

TABLE = Path(__file__).with_suffix(".txt")
ARROW = "  # -> "


def rows():
    return [line.partition(ARROW)[::2] for line in TABLE.read_text().splitlines()]


def recorded():
    return {call: outcome for call, outcome in rows() if call and not call.startswith("#")}


def write(found):
    TABLE.write_text("".join(f"{call}{ARROW}{found[call]}\n" if call in found else f"{call}\n" for call, _ in rows()))


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def weight(*shape, dtype=torch.float32):
    made = ones(*shape or (4,), dtype=dtype).requires_grad_()
    made.grad = ones(*made.shape, dtype=dtype)
    return made


def trained(name, **options):
    """Return two weights after three steps of a fused optimizer."""
    trainee = torch.tensor([3.0, -4.0]).npu().requires_grad_()
    trainee.grad = ones(2)
    optimizer = getattr(scope()["optim"], f"NpuFused{name}")([trainee], lr=0.25, **options)
    for gradient in ([4.0, 1.0], [0.5, -2.0], [0.25, 3.0]):
        trainee.grad.copy_(torch.tensor(gradient))
        optimizer.step()
    return [round(value, 3) for value in trainee.tolist()]


def cost(size):
    """Return the bytes that a block of this size takes."""
    before = torch.npu.memory_allocated()
    held = torch.empty(size, dtype=torch.uint8, device="npu")
    return torch.npu.memory_allocated(held.device) - before


def scaler(*args, **options):
    made = torch.npu.amp.GradScaler(*args, **options)
    made.scale(ones(1))
    return made


def warned(function, *args):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        function(*args)
    return sorted({each.category.__name__ for each in seen})


def state(*words):
    return torch.tensor(words).view(torch.uint8)


def variables(**values):
    return mock.patch.dict(os.environ, values)


def hccl(**config):
    """Make a group with these options, and use it."""
    options = scope()["HCCL"].Options()
    options.hccl_config = config
    dist.all_reduce(ones(1), group=dist.new_group([0], pg_options=options))


def scope():
    import torch_npu
    import torch_npu.contrib.module.npu_modules
    import torch_npu.multiprocessing.reductions
    import torch_npu.utils.collect_env

    parts = {name: getattr(torch_npu, name) for name in ("npu", "optim", "profiler", "contrib")}
    group = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    return {**globals(), **parts, "torch_npu": torch_npu, "HCCL": group, "copy": copy, "pickle": pickle}


def has_value(call):
    return ast.unparse(ast.parse(call).body[-1]).startswith("got = ")


def outcomes(before_each=lambda call: None):
    """Return, for each call, the built-in type of its exception, or else what it has put in `got`, or else "passes"."""
    found, names = {}, scope()
    gc.collect()
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        for call in recorded():
            before_each(call)
            try:
                exec(call, given := dict(names))
                found[call] = repr(given["got"]) if has_value(call) else "passes"
            except Exception as error:
                found[call] = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return found
