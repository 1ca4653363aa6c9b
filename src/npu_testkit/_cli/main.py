"""The command line. It loads torch only once it knows that it needs it."""

from __future__ import annotations

import argparse
import atexit
import importlib
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from npu_testkit._base import allowing, current_run
from npu_testkit._base.errors import DeviceError
from npu_testkit._base.version import __version__
from npu_testkit._device import loading
from npu_testkit._report import findings


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m npu_testkit",
        usage="%(prog)s FILE [args ...]\n       %(prog)s doctor\n       %(prog)s survey [options]",
        description="Run a file written for torch_npu. NPU_TESTKIT_DEVICE chooses the device.",
    )
    parser.add_argument("--version", action="version", version=f"npu-testkit {__version__}")
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a Python file; doctor, to print versions and run a self-check; or survey, to record what a card refuses",
    )
    # Everything after the file belongs to the file, even "--help" and "--".
    file, rest = parser.parse_args(arguments[:1]).file, arguments[1:]
    if file == "doctor":
        if rest:
            parser.error("doctor takes no arguments")
        return int(importlib.import_module("npu_testkit._cli.doctor").main())
    if file == "survey":
        return int(importlib.import_module("npu_testkit._cli.survey.command").main(rest))
    path = Path(file).expanduser()
    if not path.is_file():
        parser.error(
            f"{file} is a folder; use pytest --npu-compat for it" if path.is_dir() else f"no such file: {file}"
        )
    try:
        loading.load("_compat.importer").install()
    except (DeviceError, ValueError) as error:
        print(f"npu-testkit: {error}", file=sys.stderr)
        return 1
    sys.argv = [file, *rest]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(path.resolve().parent)  # as `python FILE` would have it
    atexit.register(_print_findings, os.getpid())  # so that the list comes last, after a traceback too
    current_run.lists_refusals = True
    if hasattr(os, "register_at_fork"):  # nobody would print a child's list
        os.register_at_fork(after_in_child=lambda: setattr(current_run, "lists_refusals", False))
    try:
        runpy.run_path(str(path.absolute()), run_name="__main__")
    except SystemExit as request:
        if request.code:
            raise
    finally:
        current_run.lists_refusals = False  # a thread that outlives the script gets the error itself
    return int(current_run.has_hidden_a_refusal)


def _print_findings(process: int) -> None:
    if current_run.findings and os.getpid() == process:
        sys.stdout.flush()
        heading = f"npu-testkit: {findings.total(current_run.findings)}"
        print(heading, *findings.lines(current_run.findings), sep="\n", file=sys.stderr)
        if current_run.has_hidden_a_refusal:
            print(f"A card would have stopped. To accept that, set {allowing.VARIABLE}=refusals", file=sys.stderr)
