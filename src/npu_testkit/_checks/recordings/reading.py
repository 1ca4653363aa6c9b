"""A recording, opened for one model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._checks.recordings import document
from npu_testkit._checks.recordings.fingerprint import Fingerprint, named_weights
from npu_testkit._compare.message import some
from npu_testkit._device.backend import OperandBits
from npu_testkit._storage import folders, trees
from npu_testkit._storage.files import naming


class Recording:
    """What `record_layers` wrote, under the model's names. `counterparts` gives its own for each of those.

    Attributes:
        names: The modules and weights that the model and the recording both have.
        expected: Those of the model's that the recording should have, given the modules that it was limited to.
        is_partial: It was limited, so the model's own code is all that lies between those modules.
        gradients: The backward pass was recorded, and is wanted.
        input_gradient: The first float argument was given a gradient.
    """

    def __init__(
        self, path: Path, folder: folders.Folder, model: nn.Module, counterparts: Mapping[str, str], *, gradients: bool
    ) -> None:
        self.path, self._folder, contents = path, folder, folder.document
        with naming(path / folders.INDEX):
            self.start: Fingerprint = contents["start"]
            self.device = DeviceInfo(**self.start["device"])
            self.operand_bits = OperandBits(**self.start["operand_bits"])
            self.input_gradient, self.random_streams = contents["input_gradient"], contents["random_streams"]
            self.gradients = gradients and contents["gradients"]
            self.is_partial = contents["selected"] is not None
            chosen = {"", *(contents["selected"] if self.is_partial else counterparts.values())}
            self.expected = {name for name, other in counterparts.items() if other in chosen}
            self.names = _paired(model, self.start, counterparts) & self.expected
            own_names = {counterparts[name]: name for name in self.names}
            self.trace = document.decode(contents["trace"], folder.tensors, own_names, gradients=self.gradients)
            recorded = [call["name"] for call in contents["trace"]["calls"][1:]]
        if recorded and len(self.trace.calls) == 1:
            own = [name for name, _ in model.named_modules() if name]
            raise ValueError(
                f"No module of the model has a name that {path} has: the model has {some(own) or 'none'}, and the "
                f"recording {some(recorded)}. Give name_map=, if it is the right recording"
            )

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
