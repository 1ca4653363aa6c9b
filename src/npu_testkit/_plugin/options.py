"""The plugin's options. Each is also an ini setting; the command line beats a variable, which beats the ini file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from npu_testkit._base import chips, current_run, settings

_VALUES = {
    "device": ("DEVICE", "the device under test: auto, sim, npu, npu:N, or another torch device such as cuda"),
    "seed": ("SEED", f"the seed from which every test's inputs are drawn (default: {settings.DEFAULT_SEED})"),
    "report": ("PATH", "write an HTML page of the run's checks to PATH"),
}
_SWITCHES = {
    "strict": "fail hollow passes instead of warning about them",
    "compat": "replace torch_npu.testing with npu-testkit; in a simulated run, replace all of torch_npu",
    "audit": "list the tests whose passes are hollow, and those hidden by a later test of the same name",
}
_VARIABLES: dict[str, tuple[str, Callable[[str, str], object]]] = {
    "device": (settings.DEVICE_VARIABLE, settings.parse_device),
    "seed": (settings.SEED_VARIABLE, settings.parse_seed),
    "strict": (settings.STRICT_VARIABLE, settings.parse_flag),
}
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
    for name, (metavar, text) in _VALUES.items():
        group.addoption(f"--npu-{name}", metavar=metavar, help=text)
        _declare_setting(parser, name, text)
    for name, text in _SWITCHES.items():
        group.addoption(f"--npu-{name}", action="store_const", const="true", help=text)
        _declare_setting(parser, name, text)


def _declare_setting(parser: pytest.Parser, name: str, text: str) -> None:
    # A TOML table keeps the types of `7` and `true`. Before 9.2, pytest allows a setting only one type.
    kinds: Any = str | int | bool if pytest.version_tuple[:2] >= (9, 2) and name != "report" else None
    parser.addini(f"npu_{name}", text, type=kinds, default="")


def apply(config: pytest.Config, arguments: argparse.Namespace) -> Options:
    """Check the settings, and write those that the library reads to the environment until the run ends.

    Raises:
        ValueError: A value is not valid.
    """
    given = {name: found for name in (*_VALUES, *_SWITCHES) if (found := _look_up(name, config, arguments))}
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    for name, (variable, parse) in _VARIABLES.items():
        if name in given:
            value = parse(*given[name])
            if given[name][1].startswith("--") or not settings.read(variable):
                environment.setenv(variable, str(int(value) if isinstance(value, bool) else value))
    # SEED and the card variables may belong to another tool, so they are checked only if this one is asked for.
    settings.strict()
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
        return text, f"--npu-{name}"
    text = str(config.getini(f"npu_{name}")).strip()
    return (text, f"the ini setting npu_{name}") if text else None


def _report_path(config: pytest.Config, text: str, source: str) -> Path:
    base = config.invocation_params.dir if source.startswith("--") else config.rootpath
    path = base / Path(os.path.expandvars(text.strip())).expanduser()
    if path.is_dir():
        raise ValueError(f"{source} is {text!r}, a folder; give the name of a file, such as report.html")
    return path


def _refuse_another_device(choice: str) -> None:
    started = current_run.device_info
    if started is None or choice == "auto":
        return
    kind = choice.partition(":")[0]
    if started.kind != _KINDS.get(kind, "other") or (kind != "sim" and not started.device.startswith(choice)):
        raise ValueError(f"the device {choice} was asked for, but this process already runs on {started.describe()}")
