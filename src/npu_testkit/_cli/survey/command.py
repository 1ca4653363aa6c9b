"""The survey's options and its output."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from npu_testkit._base import chips, files, settings
from npu_testkit._base.errors import DeviceError
from npu_testkit._cli.survey import disagreements, process
from npu_testkit._device import loading
from npu_testkit._sim.limits import survey
from npu_testkit._sim.limits.survey import Survey

_INTERRUPTED = 130
_OURS = rb'.{0,9}"format": "npu-testkit survey"'


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m npu_testkit survey",
        description="Try each common operator in each dtype on the device, and save what happened. "
        f"With {settings.SURVEY_VARIABLE} set to that file, the simulator refuses what this device refused.",
    )
    files_group = parser.add_mutually_exclusive_group()
    files_group.add_argument(
        "-o", "--output", type=_path, default=Path("npu-survey.json"), metavar="FILE", help="default: %(default)s"
    )
    files_group.add_argument("--read", type=_path, metavar="FILE", help="print the report of an earlier survey")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="try only these operators")
    parser.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for one trial; default: %(default)s"
    )
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _on_the_simulator(found: Survey, only: Collection[str], seconds: float) -> Survey | None:
    """Return what the tables say, by surveying the simulator for the same chip."""
    chip = chips.identify(found.chip)
    try:
        if chip is None:
            raise DeviceError(f"the simulator does not know the chip {found.chip}")
        variables = {
            settings.DEVICE_VARIABLE: "sim",
            settings.CHIP_VARIABLE: chip.family.label,
            loading.AUTOLOAD_VARIABLE: "0",
            **dict.fromkeys((settings.SURVEY_VARIABLE, settings.CARD_VARIABLE, settings.VISIBLE_CARDS_VARIABLE), ""),
        }
        taken: list[Survey] = []
        process.take("simulator, to compare", only, variables, seconds, taken)
    except DeviceError as error:
        print(f"npu-testkit: no comparison with the tables: {error}", file=sys.stderr)
        return None
    return taken[0]


def _require_writable(path: Path) -> None:
    """A survey on a card is long, so a bad path must show before it starts."""
    files.require_ours(path, _OURS)
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"cannot write {path}: {folder} is not a folder that you may write to")


def _survey_and_save(options: argparse.Namespace) -> Survey:
    taken: list[Survey] = []
    path = options.output.with_name(f"{options.output.stem}.partial.json")  # an earlier, whole survey stays
    _require_writable(options.output)
    _require_writable(path)
    try:
        process.take("survey", options.only, {}, options.timeout, taken)
        path = options.output
    finally:
        if taken:
            files.write_atomically(path, taken[0].encode(), _OURS)
            print(f"npu-testkit: wrote {path}", file=sys.stderr)
    return taken[0]


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 < options.timeout < 1e6:
        parser.error("--timeout must be a number of seconds above 0 and below a million")
    try:
        found = survey.read(options.read) if options.read else _survey_and_save(options)
        print(disagreements.report(found, _on_the_simulator(found, options.only, options.timeout)))
    except (DeviceError, ValueError, OSError) as error:
        print(f"npu-testkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
