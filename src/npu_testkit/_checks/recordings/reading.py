"""A recording, opened for one model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._checks.layers.trace import Trace
from npu_testkit._checks.recordings import document
from npu_testkit._checks.recordings.fingerprint import Fingerprint, named_weights
from npu_testkit._compare.message import some
from npu_testkit._device.backend import OperandBits
from npu_testkit._storage import folders, trees
from npu_testkit._storage.files import naming


@dataclass(frozen=True)
class Recording:
    """What `record_layers` wrote, under the model's names.

    Attributes:
        names: The modules and weights that the model and the recording both have.
        expected: Those of the model's that the recording should have, given the modules that it was limited to.
        is_partial: It was limited, so the model's own code is all that lies between those modules.
        gradients: The backward pass was recorded, and is wanted.
        input_gradient: The first float argument was given a gradient.
    """

    path: Path
    trace: Trace
    start: Fingerprint
    device: DeviceInfo
    operand_bits: OperandBits
    names: set[str]
    expected: set[str]
    is_partial: bool
    gradients: bool
    input_gradient: bool
    random_streams: dict[str, Any]
    _folder: folders.Folder

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the recorded `args` and `kwargs`."""
        if (stored := self._folder.document["arguments"]) is None:
            raise ValueError(f"The arguments hold an object that {self.path} could not store; give args and kwargs")
        with naming(self.path / folders.INDEX):
            tensors = [self._folder.tensors[number].load().requires_grad_(flag) for number, flag in stored["tensors"]]
            args, kwargs = trees.decode(stored["tree"], tensors)
        return args, kwargs

    def notes(self) -> list[str]:
        device, versions = self.device, ", ".join(" ".join(pair) for pair in self.start["versions"].items())
        where = device.describe() if device.kind != "other" else f"{device.device} ({device.name})"
        notes = [f"The reference is the recording {self.path}, made with {versions} on {where}"]
        if self._folder.unfinished:
            notes.append("A later recording at that path did not finish, so this is the one before it")
        if self.is_partial:
            notes.append("Only some modules were recorded, so the code around them was not judged")
        return notes


@contextlib.contextmanager
def opened(path: Path, model: nn.Module, counterparts: Mapping[str, str], *, gradients: bool) -> Iterator[Recording]:
    """Yield the recording. `counterparts` gives its name for each of the model's."""
    with folders.reading(path, document.KIND, document.FORMAT_VERSION) as folder:
        with naming(path / folders.INDEX):
            contents = folder.document
            start, selected = contents["start"], contents["selected"]
            chosen = None if selected is None else {"", *selected}
            expected = {name for name, other in counterparts.items() if chosen is None or other in chosen}
            names = _paired(model, start, counterparts) & expected
            gradients = gradients and contents["gradients"]
            own_names = {counterparts[name]: name for name in names}
            trace = document.decode(contents["trace"], folder.tensors, own_names, gradients=gradients)
            facts = DeviceInfo(**start["device"]), OperandBits(**start["operand_bits"]), names, expected
            options = chosen is not None, gradients, contents["input_gradient"], contents["random_streams"]
            recorded = [call["name"] for call in contents["trace"]["calls"][1:]]
        if recorded and len(trace.calls) == 1:
            own = [name for name, _ in model.named_modules() if name]
            raise ValueError(
                f"No module of the model has a name that {path} has: the model has {some(own) or 'none'}, and the "
                f"recording {some(list(dict.fromkeys(recorded)))}. Give name_map=, if it is the right recording"
            )
        yield Recording(path, trace, start, *facts, *options, folder)


def _paired(model: nn.Module, start: Fingerprint, counterparts: Mapping[str, str]) -> set[str]:
    """Return the names of the modules that the recording has, and of their weights if those have the same form."""
    names = {name for name, _ in model.named_modules(remove_duplicate=False) if counterparts[name] in start["modules"]}
    trained = set(start["trained"])
    for name, tensor in named_weights(model).items():
        other, owner = counterparts[name], name.rpartition(".")[0]
        has_same_owner = counterparts[owner] == other.rpartition(".")[0]
        form = start["weights"].get(other, {}).get("shape"), other in trained
        if has_same_owner and form == (list(tensor.shape), tensor.requires_grad):
            names.add(name)
    return names
