"""`compare_layers` and `record_layers`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from npu_testkit._checks.layers import engine, names
from npu_testkit._checks.layers.report import LayerReport
from npu_testkit._checks.options import Port, check_flags, read_arguments, read_options, read_seed
from npu_testkit._checks.recordings import writing
from npu_testkit._checks.recordings.comparing import against_recording
from npu_testkit._compare.report import conclude
from npu_testkit._compare.standard import Standards


def compare_layers(
    model: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: nn.Module | str | os.PathLike[str] | None = None,
    standard: Standards | None = None,
    gradients: bool = True,
    allowances: str | Iterable[str] = "all",
    allow_cpu_fallback: bool = False,
    port: Port | None = None,
    name_map: names.NameMap | None = None,
    seed: int | None = None,
) -> LayerReport:
    """Run a model forward and backward on the device and on the CPU, and find the first module that is wrong.

    Each module is judged on the reference's inputs and upstream gradients, so that it never fails for error that
    earlier ones passed to it. Copies are run: the model, its arguments and the random state are left as they were.

    Args:
        model: The model, on any device, in the mode and dtype to be checked.
        args: Its positional arguments, on any device. One tensor may stand alone.
        kwargs: Its keyword arguments.
        reference: Another implementation, with the same module names and weights, for the CPU to run instead. Or
            the path of a recording from `record_layers`, whose arguments are used if none are given.
        standard: A rule from `npu_testkit.standards`, in place of the default.
        gradients: False checks the forward pass alone, without autograd.
        allowances: "all", or the names of those that may pass a value which misses the standard; `()` for none.
        allow_cpu_fallback: Accept operators that torch_npu hands to the CPU.
        port: A context, such as `unittest.mock.patch(...)`, that is entered around the device's runs alone.
        name_map: For a recording with other names: a dict from the model's names to the recording's, in which a
            module's entry covers all inside it; or a function from one name to the other.
        seed: For upstream gradients; a recording has its own. The default is the `SEED` variable, or 666.

    Returns:
        The report. A wrong module does not raise: call its `assert_passed()`.

    Raises:
        TypeError: An argument is of a kind that cannot be used.
        ValueError: The model is compiled or not yet initialised, or returns nothing to compare. Or the recording is
            half-written, damaged or foreign; the message names the file.
        FileNotFoundError: There is no recording at that path.

    Warns:
        WeakCheckWarning: It passed, but part of it proved nothing.
    """
    options = read_options(locals())
    check_model(model, "model")
    arguments = read_arguments(args, kwargs)
    if isinstance(reference, str | os.PathLike):
        counterparts = names.counterparts(model, name_map)
        report = against_recording(model, arguments, _folder(reference, "reference"), counterparts, options)
    elif name_map is not None:
        raise TypeError("name_map is for a recording; a reference model must have the model's names")
    else:
        if reference is not None:
            check_model(reference, "reference")
        report = engine.against_model(model, arguments, model if reference is None else reference, options)
    return conclude(report)


def record_layers(
    model: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
    modules: Iterable[str] | str | None = None,
    gradients: bool = True,
    seed: int | None = None,
) -> Path:
    """Run a model forward and backward where it is, and write what `compare_layers(reference=path)` needs.

    It works on any torch device and starts no simulator. It first says on stderr about how much it will write.
    The model's buffers and gradients, its arguments and the random state are left as they were.

    Args:
        model: The model, on its device, in the mode and dtype to be recorded.
        args: Its positional arguments, where the model expects them. One tensor may stand alone.
        kwargs: Its keyword arguments.
        path: A folder. An earlier recording there stays whole until this one is.
        modules: Names or patterns, such as "layers.0" or "*.mlp". Only these and the modules inside them are recorded.
        gradients: False records the forward pass alone, without autograd.
        seed: For upstream gradients. The default is the `SEED` variable, or 666.

    Returns:
        The folder.

    Raises:
        TypeError: An argument is of a kind that cannot be used.
        ValueError: The model is compiled or not yet initialised, or returns nothing; or a pattern matches no module.
        OSError: The folder cannot be written, or the disk has too little room.
    """
    check_model(model, "model")
    arguments, folder = read_arguments(args, kwargs), _folder(path, "path")
    check_flags(gradients=gradients)
    selected = None if modules is None else names.select(model, modules)
    if selected is not None and "" in selected:
        selected = None
    with torch.inference_mode(False), torch.set_grad_enabled(gradients):
        writing.write(model, arguments, folder, selected, gradients=gradients, seed=read_seed(seed))
    return folder


def _folder(path: object, role: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{role} must be the path of a folder, not {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError(f"{role} is empty; give the path of a folder")
    return Path(path).expanduser()


def check_model(model: object, role: str) -> None:
    if not isinstance(model, nn.Module):
        advice = "; assert_parity checks functions" if callable(model) and not isinstance(model, type) else ""
        raise TypeError(f"{role} must be a torch.nn.Module, not {type(model).__name__}{advice}")
    for name, module in model.named_modules():
        where = f"{role}.{name}" if name else role
        if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
            raise ValueError(f"{where} is compiled, so the calls of its modules cannot be seen; pass it uncompiled")
        if any(map(nn.parameter.is_lazy, (*module._parameters.values(), *module._buffers.values()))):
            raise ValueError(f"{where} is a lazy module that has no weights yet; call the model once first")
