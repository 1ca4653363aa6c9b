"""Settings from the environment. The pytest options write to the same variables, so child processes inherit them."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence

DEVICE_VARIABLE = "NPU_TESTKIT_DEVICE"
CHIP_VARIABLE = "NPU_TESTKIT_CHIP"
STRICT_VARIABLE = "NPU_TESTKIT_STRICT"
DEVICE_COUNT_VARIABLE = "NPU_TESTKIT_DEVICE_COUNT"
MEMORY_VARIABLE = "NPU_TESTKIT_MEMORY"
SURVEY_VARIABLE = "NPU_TESTKIT_SURVEY"
STANDARD_VARIABLE = "NPU_TESTKIT_STANDARD"
TRITON_COMPILE_VARIABLE = "NPU_TESTKIT_TRITON_COMPILE"
SEED_VARIABLE = "SEED"
CARD_VARIABLE = "SET_NPU_DEVICE"
VISIBLE_CARDS_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"

DEFAULT_SEED = 666
_SEED_LIMIT = 2**32  # numpy's global stream takes nothing larger
_OTHER_DEVICES = ("cpu", "cuda", "mps", "xpu", "hpu", "mtia", "xla")
_TRUE = ("1", "true", "yes", "on", "y")
_FALSE = ("0", "false", "no", "off", "n")


def read(variable: str) -> str:
    """Return a variable without letter case and stray spaces; empty when unset."""
    return os.environ.get(variable, "").strip().lower()


def given() -> dict[str, str]:
    """Return the library's own variables that are set."""
    names = sorted(name for name in os.environ if name.startswith("NPU_TESTKIT_") or name == SEED_VARIABLE)
    return {name: os.environ[name] for name in names}


def parse_choice(text: str, valid: Sequence[str], source: str) -> str:
    """Return the entry of `valid` that `text` spells. `source` names the option or variable in the error."""
    choice = text.strip().lower()
    if choice not in valid:
        raise ValueError(f"{source} is {text!r}; valid values are {', '.join(valid)}")
    return choice


def entries(text: str) -> list[str]:
    """Split at commas, semicolons and spaces, but keep `a: b` and `a = b` together. It may be pasted from Python."""
    joined = re.sub(r"[^\S\n]*[:=][^\S\n]*", ":", re.sub(r"""[\[\]{}()"'\ufeff]""", " ", text))
    return [entry for entry in re.split(r"[\s,;，、]+", joined) if entry]  # noqa: RUF001


def parse_flag(text: str, source: str) -> bool:
    return parse_choice(text.strip() or "0", _TRUE + _FALSE, source) in _TRUE


def parse_device(text: str, source: str) -> str:
    choice = "".join(text.split()).lower() or "auto"
    if choice in ("auto", "sim") or re.fullmatch(rf"(npu|{'|'.join(_OTHER_DEVICES)})(:(0|[1-9][0-9]*))?", choice):
        return choice
    raise ValueError(
        f"{source} is {text!r}; valid values are auto, sim, npu, npu:N, "
        f"or another torch device ({', '.join(_OTHER_DEVICES)}), with or without :N"
    )


def parse_seed(text: str, source: str) -> int:
    digits = text.strip()
    if not (digits.isascii() and digits.isdigit() and int(digits) < _SEED_LIMIT):
        raise ValueError(f"{source} is {text!r}; valid values are whole numbers from 0 to {_SEED_LIMIT - 1}")
    return int(digits)


def parse_size(text: str, source: str) -> int:
    """Return bytes. As on a card's data sheet, GB means GiB."""
    found = re.fullmatch(
        r"(\d+(?:\.\d+)?)([kmgt]?)i?b?", unicodedata.normalize("NFKC", "".join(text.split())).lower().strip("\"'")
    )
    size = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0
    if size < 1 << 20:  # so that "64" is not taken for bytes
        raise ValueError(f"{source} is {text!r}; valid values are sizes from 1MiB, such as 512MiB or 2GiB")
    return size


def card_memory() -> int | None:
    return parse_size(os.environ[MEMORY_VARIABLE], MEMORY_VARIABLE) if read(MEMORY_VARIABLE) else None


def flag(variable: str) -> bool:
    return parse_flag(os.environ.get(variable, ""), variable)


def device_choice() -> str:
    return parse_device(os.environ.get(DEVICE_VARIABLE, ""), DEVICE_VARIABLE)


def seed() -> int:
    return parse_seed(os.environ[SEED_VARIABLE], SEED_VARIABLE) if read(SEED_VARIABLE) else DEFAULT_SEED


def strict() -> bool:
    return flag(STRICT_VARIABLE)


def card() -> int | None:
    """Return the card index that the environment asks for, if any."""
    text = read(CARD_VARIABLE)
    if not text:
        return None
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{CARD_VARIABLE} is {os.environ[CARD_VARIABLE]!r}; valid values are card indices: 0, 1, ...")
    return int(text)
