"""Saying what a name is that the simulated torch_npu lacks."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable
from importlib import resources

_NEEDS_A_CARD = "the simulator does not model it, so it needs the real torch_npu and Ascend hardware"
_PURPOSES = {
    "torch_npu._C": "torch_npu's native extension",
    "torch_npu._afd": "attention and FFN disaggregation",
    "torch_npu._inductor": "Ascend's backend for torch's Inductor compiler",
    "torch_npu.asd": "the detection of silent data corruption on a card",
    "torch_npu.contrib": "the vendor's library of layers and functions",
    "torch_npu.dynamo": "Ascend's graph compiler",
    "torch_npu.jit": "TorchScript fusion for Ascend",
    "torch_npu.onnx": "the ONNX export of Ascend's operators",
    "torch_npu.op_plugin": "the native operator library",
    "torchair": "Ascend's graph compiler",
}


@functools.cache
def _real_names() -> dict[str, list[str]]:
    text = (resources.files(__package__) / "real_names.txt").read_text(encoding="utf-8")
    return {section: names.split() for section, names in re.findall(r"\[(.+)\]([^\[]*)", text)}


def _is_real(path: str) -> bool:
    parent, _, name = path.rpartition(".")
    return name in _real_names().get(parent, ())


def what_is(path: str) -> str:
    """Return a sentence about a dotted name such as "torch_npu.onnx"."""
    purpose = next((text for package, text in _PURPOSES.items() if f"{path}.".startswith(f"{package}.")), None)
    if purpose:
        return f"That belongs to {purpose}; {_NEEDS_A_CARD}."
    parent = path.rpartition(".")[0]
    if parent not in _real_names():
        return f"If the real {parent} has that name, {_NEEDS_A_CARD}."
    if _is_real(path):
        return f"The real torch_npu has it, but {_NEEDS_A_CARD}."
    return (
        f"It is no public name of the real {parent} either: it may be misspelt, private, from another release, or "
        "added by a project's own patch."
    )


def error(module: str, name: str, known: Iterable[str]) -> AttributeError:
    """Return the error for an attribute that a simulated module lacks. `known` are those that it has."""
    if name.startswith("__"):
        return AttributeError(f"the simulated {module} has no attribute {name!r}")
    similar = difflib.get_close_matches(name, list(known), n=1, cutoff=0.9)
    start = f"the simulated {module} has no {name!r}{f' (it has {similar[0]!r})' if similar else ''}."
    path = f"{module}.{name}"
    if module != "torch_npu" or _is_real(path):
        return AttributeError(f"{start} {what_is(path)}")
    if name in _real_names()["operators"]:
        advice = "It is an operator of the real torch_npu, and has no stand-in here. Give it a CPU body"
    else:
        advice = f"{what_is(path)} If it is an operator, give it a CPU body"
    return AttributeError(
        f"{start} {advice}:\n\n"
        "    import npu_testkit as nt\n\n"
        "    @nt.sim.stand_in\n"
        f"    def {name}(x, ...):\n"
        "        return ...  # plain torch code on CPU tensors"
    )
