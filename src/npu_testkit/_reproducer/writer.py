"""Writing a call, its inputs as they lie in memory, and the expected values, with a script that checks them."""

from __future__ import annotations

import hashlib
import json
import os
import re
import textwrap
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from npu_testkit._base.files import write_atomically
from npu_testkit._base.probe_settings import reproducers_folder
from npu_testkit._compare.limits import default_limits
from npu_testkit._device.formats import format_of
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import describe_call
from npu_testkit._execution.copying import is_plain, storage_key
from npu_testkit._execution.reach import Reach
from npu_testkit._layout.ids import PLAIN
from npu_testkit._reproducer import template
from npu_testkit._reproducer.spelling import Speller
from npu_testkit._storage.files import pattern_of, require_safetensors

SCRIPT = "reproduce.py"
_TENSORS = "tensors.safetensors"
_NAME_LENGTH = 120
_CPU_ERRORS = 4  # a correct kernel may be this many times as far from the truth as the CPU is
_STORABLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_STORABLE += (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # type: ignore[assignment]


@dataclass(frozen=True)
class Expected:
    """A right result: its values in any precision, the dtype that it must have, and the error allowed each element."""

    values: torch.Tensor
    dtype: torch.dtype
    limit: torch.Tensor


def expecting(
    truth: torch.Tensor,
    dtype: torch.dtype,
    *,
    actual: torch.Tensor | None = None,
    baseline: torch.Tensor | None = None,
    undefined: torch.Tensor | None = None,
) -> Expected:
    """Return limits that a correct kernel meets, and the wrong result `actual` does not.

    `baseline` is the CPU's result at `dtype`. The script has no allowances, so the CPU's error stands in for them.
    """
    truth = on_host(truth)
    limit = default_limits(truth, dtype)
    if truth.numel() and (truth.is_floating_point() or truth.is_complex()):
        wide = truth.to(torch.complex128 if truth.is_complex() else torch.float64)

        def error(values: torch.Tensor) -> torch.Tensor:
            errors = (on_host(values).to(wide.dtype) - wide).abs().nan_to_num(0, 0, 0)
            return errors if undefined is None else errors.masked_fill(undefined, 0)

        if baseline is not None and baseline.shape == truth.shape:
            limit = limit.clamp(min=_CPU_ERRORS * float(error(baseline).max()))
        if actual is not None and actual.shape == truth.shape:
            limit = limit * min(float((error(actual) / limit).nan_to_num(0).max()) / 2 or 1, 1)
        truth = torch.where(truth.to(dtype).to(truth.dtype).isinf(), truth.to(dtype).to(truth.dtype), truth)
    return Expected(truth, dtype, limit if undefined is None else limit.masked_fill(undefined, torch.inf))


@dataclass(frozen=True)
class Reproducer:
    """A call that fails.

    Attributes:
        title: What is wrong, for the top of the script.
        args: With `kwargs` and what `function` holds, the tensors before the call: on any device, in their layouts.
        outputs: By path, such as "output" or "output[1]".
        after: What inputs must hold after the call, by name, such as "argument 0" or "parameter weight".
        gradients: By the input's name.
        upstream: The gradient to send into each output, by path.
        aliases: For an output, the inputs whose memory it must share. It must share no other's.
        on_host: The names of the inputs that stay on the CPU.
        poison: The value with which to fill fresh allocations; they then get guard bands too.
        runs: If more than one, all must give the same bits.
    """

    title: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, Expected] = field(default_factory=dict)
    after: Mapping[str, Expected] = field(default_factory=dict)
    gradients: Mapping[str, Expected] = field(default_factory=dict)
    upstream: Mapping[str, torch.Tensor] = field(default_factory=dict)
    aliases: Mapping[str, Collection[str]] = field(default_factory=dict)
    on_host: Collection[str] = ()
    poison: float | None = None
    runs: int = 1

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the script and its tensors into a folder, and return the script's path."""
        safetensors = require_safetensors()
        with torch.no_grad():
            script = _Script(self)
            text = script.text()
        compile(text, SCRIPT, "exec", dont_inherit=True)
        path, tensors = (Path(folder, name).expanduser() for name in (SCRIPT, _TENSORS))
        if path.exists():  # it may be the user's own, or hold their edits; the tensors tell what was written
            mark = pattern_of(_kind(path.read_bytes()))
            if not (tensors.is_file() and re.match(mark, tensors.read_bytes(), re.DOTALL)):
                raise FileExistsError(f"{path} is no unedited reproducer, and was kept; give another folder")
        content = safetensors.torch.save(script.stored, {"format": f"npu-testkit {_kind(text.encode())}"})
        write_atomically(tensors, content, pattern_of(r"reproducer \w+"))
        write_atomically(path, text.encode(), b"")
        return path


def _kind(script: bytes) -> str:
    return f"reproducer {hashlib.sha256(script).hexdigest()}"


def in_new_folder(name: str, save: Callable[[Path], Path]) -> str:
    """Save a reproducer if the project has a folder for them, and return a line that says so.

    Nothing here may hide the failure itself.
    """
    if not (parent := reproducers_folder()):
        return ""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0].rpartition("/")[2]
    stem = re.sub(r"[^\w.-]+", "_", test or name).strip("_")[:_NAME_LENGTH]
    try:
        return f"Reproducer: {save(Path(parent).expanduser() / f'{stem}-{uuid.uuid4().hex[:8]}')}"
    except Exception as error:
        return f"No reproducer was written: {error}"


class _Script:
    def __init__(self, failure: Reproducer) -> None:
        self._failure = failure
        self._inputs = dict(describe_call(failure.function, failure.args, failure.kwargs).tensors)
        self._buffers: dict[object, tuple[str, str, list[tuple[str, torch.Tensor]]]] = {}
        given = *failure.args, *failure.kwargs.values()
        used = Reach([failure.function, *given]).names | {each for each in given if isinstance(each, str)}
        self._speller = Speller(self._input, self._store_bytes, used)
        self.stored: dict[str, torch.Tensor] = {}

    def text(self) -> str:
        failure, speller, device = self._failure, self._speller, backend()
        call = f"output = {speller.spell(failure.function)}({speller.arguments(failure.args, failure.kwargs)})"
        inputs = [f"    {name!r}: {self._tensor(name, tensor)}," for name, tensor in self._inputs.items()]
        body = [*self._run(call), *self._checks()]
        buffers = [f"{variable} = {value}" for variable, value, _ in self._buffers.values()]
        body = [*buffers, "INPUTS = {", *inputs, "}", *speller.statements, "", *body]
        if failure.runs > 1:
            body = [f"FIRST = {{}}\nfor _ in range({failure.runs}):", textwrap.indent("\n".join(body), "    ")]
        main = "\n".join(body)
        head = template.HEAD.format(
            title="\n".join(map(_in_a_docstring, failure.title.splitlines())),
            device=_in_a_docstring(device.info.describe()),
            torch=torch.__version__,
            default='"npu" if torch_npu else "cpu"' if device.device.type == "npu" else repr(device.device.type),
        )
        head += "".join(f"sys.path.append({folder!r})  # where the kernel was\n" for folder in speller.folders)
        helpers = [helper for name, helper in template.HELPERS.items() if f"{name}(" in main]
        return "\n".join([head, *helpers, "", main, template.TAIL])

    def _run(self, call: str) -> Iterator[str]:
        failure, lines = self._failure, [call]
        if sent := {path: self._tensor(f"upstream of {path}", each) for path, each in failure.upstream.items()}:
            lines.insert(0, f"UPSTREAM = [{', '.join(sent.values())}]")
            lines.append(f"torch.autograd.backward([{', '.join(sent)}], UPSTREAM)")
        if failure.poison is None:
            yield from lines
        else:
            yield f"with Allocations({self._speller.spell(failure.poison)}) as allocations:"
            yield from (f"    {line}" for line in lines)
            yield "allocations.check()"

    def _checks(self) -> Iterator[str]:
        failure = self._failure
        checks = [(path, path, each) for path, each in failure.outputs.items()]
        checks += [(f"{name} after the call", f"INPUTS[{name!r}]", each) for name, each in failure.after.items()]
        checks += [
            (f"gradient of {name}", f"INPUTS[{name!r}].grad", each)
            for name, each in failure.gradients.items()
            if not self._is_intermediate(name)
        ]
        for label, actual, expected in checks:
            values = self._store(f"expected {label}", expected.values)
            limit = self._store(f"limit of {label}", expected.limit)
            if failure.runs > 1:
                values = f"FIRST.setdefault({label!r}, {actual}.detach().cpu().clone())"
                limit = "torch.tensor(0)"
            yield f"check({label!r}, {actual}, {expected.dtype}, {values}, {limit})"
        for path, shared in failure.aliases.items():
            yield from (f"check_sharing({path!r}, {path}, INPUTS[{name!r}], {name in shared})" for name in self._inputs)
        for variable, _, views in self._buffers.values():
            geometries = [(tuple(view.shape), view.stride(), view.storage_offset()) for _, view in views]
            before = self._stored(variable, views[0][1].dtype)
            if not any(0 in strides and 0 not in shape for shape, strides, _ in geometries):
                yield f"check_surroundings({views[0][0]!r}, {variable}, {before}, {str(geometries)[1:-1]})"

    def _input(self, tensor: torch.Tensor) -> str:
        name = next((name for name, known in self._inputs.items() if known is tensor), f"tensor {len(self._inputs)}")
        self._inputs[name] = tensor
        return f"INPUTS[{name!r}]"

    def _is_intermediate(self, name: str) -> bool:
        """Autograd lets a call write to a tensor that requires grad only if it is no leaf."""
        return name in self._failure.after and not self._inputs[name].is_leaf

    def _tensor(self, name: str, tensor: torch.Tensor) -> str:
        move = '.to("cpu", copy=True)' if name in self._failure.on_host else ".to(DEVICE, copy=True)"
        key = storage_key(tensor)
        is_shared = sum(storage_key(other) == key for other in self._inputs.values()) > 1
        if is_plain(tensor) and tensor.numel() and (is_shared or not _fills_its_storage(tensor)):
            if (key, tensor.dtype) not in self._buffers:
                variable, cells = f"BUFFER_{len(self._buffers)}", tensor.untyped_storage().nbytes() // tensor.itemsize
                whole = self._store(variable, tensor.detach().as_strided((cells,), (1,), 0))
                self._buffers[key, tensor.dtype] = variable, whole + move, []
            variable, _, views = self._buffers[key, tensor.dtype]
            views.append((name, tensor))
            text = f"{variable}.as_strided{tuple(tensor.shape), tensor.stride(), tensor.storage_offset()}.detach()"
        else:
            text = self._store(name, tensor) + move
            if tensor.layout != torch.strided:
                text += f".to_sparse(layout={tensor.layout})"
            elif (format := format_of(tensor)) not in PLAIN or format != format_of(tensor.new_empty(tensor.shape)):
                text = f"in_format({text}, {int(format)})"
        if isinstance(tensor, torch.nn.Parameter):
            return f"torch.nn.Parameter({text}, {tensor.requires_grad})"
        return text + (".requires_grad_()" + ".clone()" * self._is_intermediate(name) if tensor.requires_grad else "")

    def _store(self, key: str, tensor: torch.Tensor) -> str:
        values = on_host(tensor).clone(memory_format=torch.contiguous_format)
        if values.dtype in _STORABLE:
            self.stored[key] = values
            return self._stored(key, values.dtype)
        self.stored[key] = values.view(-1).view(torch.uint8)
        return f"{self._stored(key, values.dtype)}.view({tuple(values.shape)})"

    def _stored(self, key: str, dtype: torch.dtype) -> str:
        return f"STORED[{key!r}]" + ("" if dtype in _STORABLE else f".view({dtype})")

    def _store_bytes(self, data: bytes) -> str:
        return self._store(f"object {len(self.stored)}", torch.frombuffer(bytearray(data), dtype=torch.uint8))


def _in_a_docstring(line: str) -> str:
    return json.dumps(line)[1:-1]


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
