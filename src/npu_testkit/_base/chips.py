"""The one table of Ascend chips."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from npu_testkit._base import settings


@dataclass(frozen=True)
class Family:
    """Chips that behave alike. `names[i]` has the SoC number `first_soc + i`."""

    label: str
    names: tuple[str, ...]
    first_soc: int
    memory_gib: int  # of most models
    bf16: bool = True
    fp8: bool = False
    hf32_bits: int | None = None  # mantissa bits; a chip without HF32 lowers fp32 matrix operands to fp16
    saturates: bool = False
    jit_by_default: bool = False
    internal_formats: bool = True


def _names(stem: str, suffixes: str) -> tuple[str, ...]:
    return tuple(f"Ascend{stem}{suffix}" for suffix in suffixes.split())


def _first_generation(label: str, names: tuple[str, ...], first_soc: int, memory_gib: int) -> Family:
    return Family(label, names, first_soc, memory_gib, bf16=False, saturates=True, jit_by_default=True)


FAMILIES = (
    Family("910B", _names("910B", "1 2 2C 3 4 4-1"), 220, 64, hf32_bits=11),
    Family("910_93", _names("910_93", "91 92 81 82 72 62 63"), 250, 64, hf32_bits=11),
    Family("950", ("Ascend950",), 260, 128, fp8=True, hf32_bits=10, internal_formats=False),
    _first_generation("910A", _names("910", "PremiumA ProA A ProB B"), 100, 32),
    _first_generation("310P", _names("310P", "1 2 3 4 5 7"), 200, 24),
    _first_generation("310B", _names("310B", "1 2 3 4"), 240, 8),
)
_BY_LABEL = {family.label.lower(): family for family in FAMILIES}
_GENERATIONS = {"a1": "910a", "a2": "910b", "a3": "910_93", "910c": "910_93"}
# Cube and vector cores, by the start of the model's name; the first match holds. For 910B, 910_93, 950 and 310B the
# source is the target table of Huawei's compiler (AscendNPU-IR, NPUTargetSpec.td). The others are unconfirmed.
_CORES = (
    (r"910B[12]|910_93[89]", 24, 48),
    (r"910B[34]|910_93[67]", 20, 40),
    (r"950.._957", 28, 56),
    (r"950.._95[9A]", 36, 72),
    (r"950", 32, 64),
    (r"910(Pro)?B", 30, 30),  # one core of the first generation holds both units
    (r"910", 32, 32),
    (r"310P", 8, 8),
    (r"310B", 1, 1),
)
# The models that have less memory than their family, by vllm-ascend's tutorials.
_MEMORY_GIB = ((r"910B4$", 32), (r"950DT", 96))
_MODEL_OF_950 = re.compile(r"950(pr|dt)(_95\w\w)?")


@dataclass(frozen=True)
class Chip:
    name: str
    family: Family

    @property
    def soc(self) -> int:
        names = self.family.names
        return self.family.first_soc + (names.index(self.name) if self.name in names else 0)

    @property
    def cube_cores(self) -> int:
        """The number of AI cores, each of which has one matrix unit."""
        return self._cores()[0]

    @property
    def vector_cores(self) -> int:
        return self._cores()[1]

    @property
    def memory_gib(self) -> int:
        sizes = (size for model, size in _MEMORY_GIB if re.match(f"Ascend{model}", self.name))
        return next(sizes, self.family.memory_gib)

    def _cores(self) -> tuple[int, int]:
        return next((cube, vector) for model, cube, vector in _CORES if re.match(f"Ascend(?:{model})", self.name))


def identify(device_name: str) -> Chip | None:
    """Return the chip behind a name as `torch.npu.get_device_name` gives it, or None for an unknown one."""
    if device_name.startswith("Ascend950"):
        return Chip(device_name, _BY_LABEL["950"])
    return next((Chip(device_name, family) for family in FAMILIES if device_name in family.names), None)


def _bare(text: str) -> str:
    return "".join(text.split()).lower().removeprefix("ascend")


def parse(text: str, source: str) -> tuple[Chip, ...]:
    """Return the chips that a user means by a family ("910B", "A2") or one model ("Ascend910B3").

    "Ascend910B" is also the name of one first-generation model, but people who type it mean the family.
    """
    key = _bare(text)
    if family := _BY_LABEL.get(_GENERATIONS.get(key, key)):
        return tuple(Chip(name, family) for name in family.names)
    if _MODEL_OF_950.fullmatch(key):
        return (Chip(f"Ascend{key.upper()}", _BY_LABEL["950"]),)
    for family in FAMILIES:
        for name in family.names:
            if _bare(name) == key:
                return (Chip(name, family),)
    raise ValueError(
        f"{source} is {text!r}; valid values are {', '.join(family.label for family in FAMILIES)}, "
        "A1, A2, A3, or one model such as 910B3"
    )


def matches(device_name: str, wanted: tuple[Chip, ...]) -> bool:
    """Tell whether a device is one of the chips that `parse` returned."""
    chip = identify(device_name)
    return chip is not None and any(chip.soc == other.soc and chip.name.startswith(other.name) for other in wanted)


def simulated_chip() -> Chip:
    text = os.environ.get(settings.CHIP_VARIABLE, "").strip()
    return parse(text or "910B", settings.CHIP_VARIABLE)[0]
