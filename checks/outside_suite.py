"""Run a folder of someone else's tests, unchanged, and print the pass rate, the skips and the portability warnings.

Each file runs under pytest with --npu-compat, in a forked process, so a crash or a hang loses only that file. Such a
file, or one that cannot be imported, counts as one failure. The pass rate leaves skipped tests out, and the last line
says how many they are. Usage: python checks/outside_suite.py FOLDER [--every N] [--log FILE] [-- PYTEST_OPTIONS]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

import npu_testkit as nt
from npu_testkit._base import current_run


@dataclass
class Outcome:
    test: str
    status: str = "passed"
    reason: str = ""
    refused: list[str] = field(default_factory=list)
    falls_back: list[str] = field(default_factory=list)
    deviates: list[str] = field(default_factory=list)


class Recorder:
    """The pytest plugin that appends each test's outcome to the log as soon as it is known."""

    def __init__(self, log: Path, file: Path, first: int | None) -> None:
        self.log, self.file, self.first = log, file, first
        self.outcome = Outcome(file.name)

    def write(self, outcome: Outcome) -> None:
        with self.log.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(asdict(outcome)) + "\n")

    def pytest_collection_modifyitems(self, items):
        items[:] = items[: self.first]

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(Outcome(self.file.name, report.outcome, reason_of(report)))

    def pytest_runtest_logstart(self, nodeid):
        self.outcome = Outcome(f"{self.file.name}::{nodeid.partition('::')[2]}")
        current_run.findings.clear()

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.outcome.status != "failed":
            self.outcome.status, self.outcome.reason = report.outcome, reason_of(report)

    def pytest_runtest_logfinish(self):
        for finding in current_run.findings:
            kind = "refused" if finding.is_refused else "falls_back" if finding.falls_back else "deviates"
            getattr(self.outcome, kind).append(f"{finding.operator}: {finding.limit}")
        self.write(self.outcome)


def reason_of(report) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else report.longreprtext.strip().rpartition("\n")[2])[:400]


def run_file(recorder: Recorder, scratch: str, pytest_options: list[str]) -> None:
    os.chdir(scratch)
    with Path(os.devnull).open("w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else is installed must not change the figure
    fixed = [
        "-p",
        "npu_testkit",
        "--npu-compat",
        "-p",
        "no:cacheprovider",
        "--tb=line",
        "--assert=plain",
        "-c",
        os.devnull,
    ]
    code = pytest.main([str(recorder.file), *fixed, *pytest_options], plugins=[recorder])
    if code in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        recorder.write(Outcome(recorder.file.name, "failed", f"pytest could not run the file ({code.name})"))


def run_files(files: list[Path], log: Path, options: argparse.Namespace, pytest_options: list[str]) -> None:
    sys.dont_write_bytecode, current_run.announce_device = True, False
    torch.set_num_threads(1)
    nt.compat.install()
    nt.device()
    for name in ("torch_npu.testing.testcase", "torch._dynamo", "hypothesis"):  # once, and not in every child
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()  # pytest collects garbage several times as it ends, which would take a third of the time
    tqdm.monitor_interval = 0  # no thread beside a fork
    for file in tqdm(files, unit="file", disable=None):
        recorder = Recorder(log, file, options.first)
        with tempfile.TemporaryDirectory() as scratch:
            child = multiprocessing.get_context("fork").Process(
                target=run_file, args=(recorder, scratch, pytest_options)
            )
            child.start()
            child.join(options.seconds)
            problem = "ran past the time limit" if child.is_alive() else f"crashed with code {child.exitcode}"
            child.kill()
            child.join()
        if child.exitcode:
            recorder.write(Outcome(file.name, "failed", f"the file {problem}"))


def print_most_common(title: str, texts: list[str]) -> None:
    counts = collections.Counter(re.sub(r"\s+", " ", text)[:140] for text in texts)
    if counts:
        print(title, *(f"{count:6} {text}" for text, count in counts.most_common(25)), sep="\n")


def summarize(log: Path) -> float:
    outcomes = [Outcome(**json.loads(line)) for line in log.read_text(encoding="utf-8").splitlines()]
    ran = [outcome for outcome in outcomes if outcome.status != "skipped"]
    for status in ("skipped", "failed"):
        print_most_common(status.capitalize(), [outcome.reason for outcome in outcomes if outcome.status == status])
    print_most_common("Warned of a refusal", [text for outcome in ran for text in set(outcome.refused)])
    print_most_common("Warned of a fall-back", [text for outcome in ran for text in set(outcome.falls_back)])
    print_most_common("Warned of a defect", [text for outcome in ran for text in set(outcome.deviates)])

    def share(count: int) -> str:
        return f"{count} ({count / max(len(ran), 1):.1%})"

    passed = sum(outcome.status == "passed" for outcome in ran)
    print(
        f"Of {len(ran)} tests that ran, {share(passed)} passed; {len(outcomes) - len(ran)} more were skipped. "
        f"Portability warnings: {share(sum(bool(outcome.refused) for outcome in ran))} of a refusal, "
        f"{share(sum(bool(outcome.falls_back) and not outcome.refused for outcome in ran))} of a fall-back only."
    )
    return 100 * passed / max(len(ran), 1)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="folders of test_*.py files, or single files")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth file")
    parser.add_argument("--start", type=int, default=0, metavar="K", help="and begin with the Kth")
    parser.add_argument("--first", type=int, metavar="N", help="run only the first N tests of each file")
    parser.add_argument("--seconds", type=float, default=120, help="the time limit for one file")
    parser.add_argument(
        "--log", type=Path, help="add a JSON line for each test to this file; the summary covers it all"
    )
    parser.add_argument("--need", type=float, default=0, metavar="PERCENT", help="exit with 1 below this pass rate")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    found = [sorted(path.glob("test_*.py")) if path.is_dir() else [path] for path in map(Path.resolve, options.paths)]
    for path, files in zip(options.paths, found, strict=True):
        if not (files and files[0].is_file()):
            parser.error(f"no test files at {path}")
    if not (found or (options.log and options.log.is_file())):
        parser.error("give a folder of tests, or the --log of an earlier run")
    with tempfile.TemporaryDirectory() as folder:
        log = (options.log or Path(folder, "log")).resolve()
        log.touch()
        if files := [file for files in found for file in files][options.start :: options.every]:
            run_files(files, log, options, arguments[split + 1 :])
            print(current_run.device_info.describe())
        return int(summarize(log) < options.need)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
