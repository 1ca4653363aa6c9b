"""What Huawei's compiler says about a launch: it fits, it is refused, or the answer is inconclusive."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from triton import JITFunction
from triton.runtime.cache import get_cache_manager

from npu_testkit._base import current_run, settings, user_code
from npu_testkit._base.errors import DeviceError, UnsupportedError, WeakCheckWarning
from npu_testkit._sim import state
from npu_testkit._sim.triton.compiler import request

_COMPILED = "Triton kernels compiled"
_FAMILIES = ("910B", "910_93")
_SECONDS = 120
_WORKER = Path(__file__).with_name("worker.py")
_VARIABLES = ("TRITON_ALL_BLOCKS_PARALLEL", "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", "TRITON_DEBUG")
_MEMORIES = {"ub": "Unified Buffer", "cbuf": "L1 buffer", "cc": "L0C buffer", "ca": "L0A buffer", "cb": "L0B buffer"}
_OVERFLOW = re.compile(r"(\w+) overflow, requires (\d+) bits while (\d+) bits available")
_LAST_STAGE = "External hivmc run fails"  # it comes with CANN, and runs after memory has been planned
# A name of a later release, a fault in its own library, or a user's class, which is sent as a module of its members.
_UNKNOWN_TO_IT = re.compile(r"has no attribute|unexpected keyword argument|_builder|'module' object")
_FRONT_END = ("CompilationError", "CompileTimeAssertionFailure")
_BITS_PER_KIB = 8192


@dataclass(frozen=True)
class Verdict:
    kind: Literal["fits", "refused", "inconclusive"]
    reason: str = ""


def full_name(kernel: JITFunction) -> str:
    return f"{kernel.fn.__module__}.{kernel.fn.__qualname__}"


def require_fit(kernel: JITFunction, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    current_run.tallies.setdefault(_COMPILED, set())  # the closing line says so when none was
    if not _wanted():
        return
    try:
        launch = request.describe(kernel, arguments, options)
    except request.UndescribableError as error:
        verdict = Verdict("inconclusive", str(error))
    else:
        variables = {name: os.environ.get(name) for name in _VARIABLES}
        verdict = _verdict(json.dumps(launch | {"chip": state.chip.name, "variables": variables}))
    if verdict.kind == "fits":
        current_run.tally(_COMPILED, full_name(kernel))
        return
    constants = ", ".join(f"{param.name}={arguments[param.name]}" for param in kernel.params if param.is_constexpr)
    subject = f"Triton kernel {kernel.__name__}({constants}) for {state.chip.name}"
    if verdict.kind == "refused":
        raise UnsupportedError(
            f"Huawei's compiler refuses the {subject}: {verdict.reason}\n"
            f"The compiler is {_compiler()}. If the one on your card accepts the kernel, "
            f"set {settings.TRITON_COMPILE_VARIABLE}=0."
        )
    current_run.tally("Triton kernels whose compilation was inconclusive", full_name(kernel))
    warnings.warn(
        f"Compiling the {subject} was inconclusive, so it is unknown whether it fits: {verdict.reason}",
        WeakCheckWarning,
        stacklevel=user_code.caller()[1],
    )


def ttir(kernel: JITFunction, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """Return the first stage's output, from the Triton that is installed."""
    launch = request.describe(kernel, arguments, options) | {"chip": state.chip.name, "only_ttir": True}
    answer = json.loads(_ask(json.dumps(launch)))
    if "ttir" not in answer:
        raise RuntimeError(f"The installed Triton makes no TTIR for {kernel.__name__}: {answer['errors'][-1][1]}")
    return str(answer["ttir"])


def _wanted() -> bool:
    if not settings.read(settings.TRITON_COMPILE_VARIABLE):
        return _compiler() is not None
    wanted = settings.flag(settings.TRITON_COMPILE_VARIABLE)
    if wanted and _compiler() is None:
        raise DeviceError(
            f"{settings.TRITON_COMPILE_VARIABLE} asks for Huawei's Triton compiler, which is not installed. "
            "Install 'npu-testkit[triton-ascend]' in an environment without stock Triton."
        )
    return wanted


@functools.cache
def _compiler() -> str | None:
    if "triton.backends.ascend" not in sys.modules:
        return None
    try:
        return " with ".join(f"{name} {importlib.metadata.version(name)}" for name in ("triton-ascend", "ascendnpu-ir"))
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def _verdict(launch: str) -> Verdict:
    if state.chip.family.label not in _FAMILIES:
        return Verdict("inconclusive", f"the compiler is used only for the {' and '.join(_FAMILIES)} families")
    key = hashlib.sha256(f"{_compiler()}{launch}".encode() + _WORKER.read_bytes()).hexdigest()
    with contextlib.suppress(OSError, ValueError, KeyError):  # a damaged entry is made again
        if path := get_cache_manager(key).get_file("npu_testkit.json"):
            stored = _read(json.loads(Path(path).read_text(encoding="utf-8")))
            if stored.kind != "inconclusive":
                return stored
    try:
        answer = _ask(launch)
    except subprocess.TimeoutExpired:
        return Verdict("inconclusive", f"the compiler took more than {_SECONDS} seconds")
    except subprocess.CalledProcessError as crash:
        return Verdict("inconclusive", f"the compiler ended with status {crash.returncode}: {_gist(crash.stderr)}")
    verdict = _read(json.loads(answer))
    # A stage that was killed, or ran out of memory or disk, may well give an answer next time.
    with contextlib.suppress(OSError):
        if verdict.kind != "inconclusive":
            get_cache_manager(key).put(answer, "npu_testkit.json", binary=False)
    return verdict


def _ask(launch: str) -> str:
    package = importlib.util.find_spec("ascendnpuir")
    binaries = [str(Path(package.origin).with_name("bin"))] if package and package.origin else []
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        variables |= {"PATH": os.pathsep.join([*binaries, *os.get_exec_path()]), "TRITON_CACHE_DIR": folder}
        subprocess.run(
            [sys.executable, _WORKER, answer],
            input=launch,
            env=variables,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            check=True,
        )
        return answer.read_text(encoding="utf-8")


def _read(answer: dict[str, Any]) -> Verdict:
    kinds, text = [kind for kind, _ in answer["errors"]], "\n".join(message for _, message in answer["errors"])
    if overflow := _OVERFLOW.search(text):
        memory, needed, available = overflow[1], int(overflow[2]), int(overflow[3])
        reason = (
            f"{memory} overflow. It needs {needed / _BITS_PER_KIB:g} KiB of the {_MEMORIES.get(memory, memory)}, "
            f"and a core has {available / _BITS_PER_KIB:g} KiB. Use smaller blocks, and loop over them."
        )
        if answer["unknown_options"]:
            return Verdict(
                "inconclusive", f"it does not know {', '.join(answer['unknown_options'])}. Without: {reason}"
            )
        return Verdict("refused", reason)
    if not kinds or _LAST_STAGE in text:
        return Verdict("fits")
    if kinds[0] in _FRONT_END and "UnsupportedLanguageConstruct" not in kinds and not _UNKNOWN_TO_IT.search(text):
        return Verdict("refused", _front_end_reason(text, answer["errors"][-1][1]))
    return Verdict("inconclusive", _gist(text))


def _front_end_reason(text: str, cause: str) -> str:
    marked = re.findall(r"^ *(.*)\n *\^$", text, re.MULTILINE)  # each error quotes the source down to a caret
    said = cause.rpartition("^\n")[2].strip()
    return "\n  ".join([f"its front end says: {said}", *marked])


def _gist(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return next((line for line in lines if "error:" in line), lines[-1] if lines else "no message")[:300]
