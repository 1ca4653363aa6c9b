"""The plugin's options. Each is also an ini setting; the command line beats a variable, which beats the ini file."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from npu_testkit._base import allowing, chips, current_run, files, probe_settings, settings
from npu_testkit._device import loading
from npu_testkit._report import page

_SETTINGS = {  # what the help calls the value, or None for a switch; and the help
    "device": ("DEVICE", "the device under test: auto, sim, npu, npu:N, or another torch device such as cuda"),
    "chip": ("CHIP", "the chip to simulate, such as 910B or 310P (default: 910B)"),
    "device_count": ("N", "the number of simulated cards (default: 1)"),
    "memory": ("SIZE", "the memory of each simulated card, such as 2GiB (default: the chip's, if the host has room)"),
    "survey": ("PATH", "a file from `python -m npu_testkit survey`; the simulator refuses what that card refused"),
    "triton_compile": ("ON|OFF", "also compile Triton kernels with Huawei's compiler (default: on if it is installed)"),
    "seed": ("SEED", f"the seed from which every test's inputs are drawn (default: {settings.DEFAULT_SEED})"),
    "allow": ("KINDS", f"what gives a warning and no failure: {', '.join(allowing.KINDS)}"),
    "standard": ("RULE", "the standard for checks that name none, such as allclose(rtol=1e-3, atol=1e-3)"),
    "probes": ("NAMES", "the probes for parity checks that name none, such as all"),
    "skip_probes": ("NAMES", "probes or classes of variants that every parity check leaves out"),
    "may_refuse": ("NAMES", "probes or classes of variants for which every kernel may raise a clean exception"),
    "roles": ("ROLES", "the roles of parameters with these names, such as out=output, workspace=scratch"),
    "reproducers": ("PATH", "write a reproducer for every parity check that fails into the folder PATH"),
    "report": ("PATH", "write an HTML page of the run's checks to PATH"),
    "strict": (None, "fail weak checks and portability findings, instead of warning about them"),
    "compat": (None, "replace torch_npu.testing with npu-testkit; in a simulated run, replace all of torch_npu"),
    "audit": (None, "list the tests whose checks are weak, and those hidden by a later test of the same name"),
}
_PATHS = ("survey", "reproducers", "report")
_LISTS = ("allow", "probes", "skip_probes", "may_refuse", "roles")
_SIMULATOR_SETTINGS = ("chip", "device_count", "memory", "survey")


def _parse_count(text: str, source: str) -> int:
    digits = text.strip()
    if not (digits.isascii() and digits.isdigit() and int(digits)):
        raise ValueError(f"{source} is {text!r}; valid values are whole numbers from 1")
    return int(digits)


def _parse_standard(text: str, source: str) -> object:
    loading.import_torch()
    from npu_testkit._compare.standards.parsing import parse_standard

    return parse_standard(text, source)


def _parse_file(text: str, source: str) -> None:
    if not Path(text).is_file():
        raise ValueError(f"{source} names {text}, which is not a file")


def _parse_folder(text: str, source: str) -> None:
    if Path(text).is_file():
        raise ValueError(f"{source} names {text}, a file; give a folder")


_PARSERS: dict[str, Callable[[str, str], object]] = {
    "device": settings.parse_device,
    "chip": chips.parse,
    "device_count": _parse_count,
    "memory": settings.parse_size,
    "survey": _parse_file,
    "triton_compile": settings.parse_flag,
    "seed": settings.parse_seed,
    "strict": settings.parse_flag,
    "allow": allowing.parse,
    "standard": _parse_standard,
    **dict.fromkeys(("probes", "skip_probes", "may_refuse"), probe_settings.parse_names),
    "roles": probe_settings.parse_roles,
    "reproducers": _parse_folder,
}
"""For the settings that are also variables."""
_KINDS = {"sim": "simulated", "npu": "hardware"}


@dataclass(frozen=True)
class Options:
    """The settings that only the plugin reads. The others live in the environment."""

    any_given: bool
    compat: bool
    audit: bool
    report: Path | None


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("npu-testkit", "checking PyTorch code for Ascend NPUs")
    for name, (metavar, text) in _SETTINGS.items():
        form: Any = {"metavar": metavar} if metavar else {"action": "store_const", "const": "true"}
        group.addoption(_option(name), help=text, **form)
        # A TOML table keeps the types of `7` and `true`. Before 9.2, pytest allows a setting only one type.
        kinds: Any = str | int | bool if pytest.version_tuple[:2] >= (9, 2) and name not in _PATHS else None
        kinds = "linelist" if name in _LISTS else kinds
        parser.addini(f"npu_{name}", text, type=kinds, default="")


def _option(name: str) -> str:
    return f"--npu-{name.replace('_', '-')}"


def apply(config: pytest.Config, arguments: argparse.Namespace, environment: pytest.MonkeyPatch) -> Options:
    """Check the settings, and write those that the library reads to the environment until the run ends.

    Raises:
        ValueError: A value is not valid.
    """
    given = {name: found for name in _SETTINGS if (found := _look_up(name, config, arguments))}
    has_simulator = current_run.device_info is not None and current_run.device_info.kind == "simulated"
    # The standard comes last: reading it imports torch, which must already know the device.
    for name in sorted(given.keys() & _PARSERS.keys(), key=lambda name: (name == "standard", name)):
        text, source = given[name]
        variable = settings.SEED_VARIABLE if name == "seed" else f"NPU_TESTKIT_{name.upper()}"
        text = str(_path(config, text, source)) if name in _PATHS else text.strip()
        value = _PARSERS[name](text, source)
        if source.startswith("--") or not settings.read(variable):
            text = str(int(value)) if isinstance(value, int) else value if isinstance(value, str) else text
            if name in _SIMULATOR_SETTINGS and has_simulator and text != os.environ.get(variable):
                raise ValueError(f"{source} comes too late: this process has already started the simulator")
            environment.setenv(variable, text)
    # SEED and the card variables may belong to another tool, so they are checked only if this one is asked for.
    settings.strict()
    allowing.allowed()
    chips.simulated_chip()
    choice = settings.device_choice()
    if given:
        settings.seed()
        settings.card()
    if "device" in given:
        _refuse_another_device(choice)
    return Options(
        any_given=bool(given),
        compat="compat" in given and settings.parse_flag(*given["compat"]),
        audit="audit" in given and settings.parse_flag(*given["audit"]),
        report=_report_path(config, *given["report"]) if "report" in given else None,
    )


def _look_up(name: str, config: pytest.Config, arguments: argparse.Namespace) -> tuple[str, str] | None:
    """Return a setting's text and where it was written."""
    if (text := getattr(arguments, f"npu_{name}", None)) is not None:
        return text, _option(name)
    try:
        value = config.getini(f"npu_{name}")
    except TypeError as error:  # a TOML value of another type
        raise ValueError(str(error)) from None
    text = "\n".join(value) if isinstance(value, list) else str(value)
    text = re.sub(r"\s#.*", "", text).strip()  # pytest keeps comments at the end of a line, and quotes
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return (text, f"the ini setting npu_{name}") if text else None


def _path(config: pytest.Config, text: str, source: str) -> Path:
    base = config.invocation_params.dir if source.startswith("--") else config.rootpath
    return base / Path(os.path.expandvars(text.strip())).expanduser()


def _report_path(config: pytest.Config, text: str, source: str) -> Path:
    path = _path(config, text, source)
    if path.is_dir():
        raise ValueError(f"{source} is {text!r}, a folder; give the name of a file, such as report.html")
    files.require_ours(path, page.OURS)
    return path


def _refuse_another_device(choice: str) -> None:
    started = current_run.device_info
    if started is None or choice == "auto":
        return
    kind = choice.partition(":")[0]
    if started.kind != _KINDS.get(kind, "other") or (kind != "sim" and not started.device.startswith(choice)):
        raise ValueError(f"the device {choice} was asked for, but this process already runs on {started.describe()}")
