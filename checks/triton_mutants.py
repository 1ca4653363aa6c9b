"""Plant one fault at a time in Liger-Kernel's kernels for Ascend, and count what notices.

The argument is a checkout of linkedin/Liger-Kernel. Each mutant gets `probes="all"` from one small input, and the
smallest cases of the library's own tests. One that neither kills still counts if it differs from the unchanged kernel,
or raises, at one of SHAPES. The check fails if the probes kill under 90%.
"""

import argparse
import ast
import collections
import functools
import importlib
import math
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch

import npu_testkit as nt
from checks.triton_operators import find, liger_operators

SMALL = 6, 64
SHAPES = (1, 1), (5, 33), (7, 100), (130, 17), (401, 40), (3, 1025), (2, 4099), (2, 16391), (2, 40001)
SECONDS = 200  # a mutant may never end
OWN_CASES = 3
# The probes that find a true fault in the unchanged operator.
SKIPPED = {
    "softmax": ["sizes: blocks"],  # the kernel for rows above 8,192 calls tl.float32 as a function
    "poly_norm": ["sizes: blocks"],  # for rows above 2,048, all programs store their sums to the same cells
    "sparsemax": ["values: nan", "values: inf"],  # it gives zeros
    "group_norm": ["sizes: empty", "sizes: blocks", "sizes: large"],  # it reads past the end of a large batch
    "rope": ["layouts: permuted", "sizes: one"],  # it overwrites q and k; it takes the wrong stride for one token
}


def changes(node, strides):
    """Yield the kind of each fault that fits a node, and the source that takes its place."""
    text = ast.unparse
    match node:
        case ast.Call(ast.Attribute(owner, name), args, keywords):
            if any(each.arg == "mask" for each in keywords):
                yield "drop a mask", text(ast.Call(node.func, args, []))
            if other := next((each for each in keywords if each.arg == "other"), None):
                kept = [each for each in keywords if each is not other]
                yield "wrong other", text(ast.Call(node.func, args, [*kept, ast.keyword("other", ast.Constant(1))]))
            if name == "to":
                yield "drop a cast", f"({text(owner)})"
            if name == "cdiv":
                yield "floor for cdiv", f"(({text(args[0])}) // ({text(args[1])}))"
            if name == "num_programs":
                yield "wrong step", f"({text(node)} + 1)"
            if name == "atomic_add":
                (pointer, value), rest = map(text, args[:2]), ", ".join(text(x) for x in keywords if x.arg == "mask")
                yield "drop an atomic", f"tl.store({pointer}, tl.load({pointer}, {rest}) + {value}, {rest})"
        case ast.Name(name, ast.Load()) if name in strides[1:]:
            yield "swap a stride", strides[strides.index(name) - 1]
        case ast.Compare(left, [ast.Lt()], [right]):
            yield "<= for <", f"{text(left)} <= {text(right)}"
        case ast.AugAssign(target, ast.Add(), value):
            yield "= for +=", f"{text(target)} = {text(target)} * 0 + ({text(value)})"
        case ast.BinOp(left, ast.Sub(), right):
            yield "+ for -", f"(({text(left)}) + ({text(right)}))"


def mutants(kernel, count):
    """Return a seeded sample, with the kinds in turn."""
    lines, strides = kernel.src.splitlines(keepends=True), [name for name in kernel.arg_names if "stride" in name]
    by_kind = collections.defaultdict(list)
    for node in ast.walk(ast.parse(kernel.src)):
        for kind, new in changes(node, strides):
            before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
            after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
            by_kind[kind].append((kind, f"{kernel.__name__}:{node.lineno} {new[:60]}", before + new + after))
    draws = random.Random(kernel.__name__)
    ranked = [
        (rank, draws.random(), each)
        for found in by_kind.values()
        for rank, each in enumerate(draws.sample(found, len(found)))
    ]
    return [each for *_, each in sorted(ranked)[:count]]


def case(name, dtype, shape):
    torch.manual_seed(0)
    _, args, reference, *call = next(each for each in liger_operators(dtype, *shape) if each[0] == name)
    return functools.partial(call[0], find(name)) if call else find(name), args, reference


def probe(name, **options):
    for dtype, probes in ((torch.bfloat16, ()), (torch.float32, ()), (torch.float32, "all")):
        kernel, args, reference = case(name, dtype, SMALL)
        skipped = ["sizes: grid", *SKIPPED.get(name.split(".")[1], ())]
        nt.assert_parity(kernel, args, reference=reference, probes=probes, skip_probes=skipped, **options)


class SmallestCases:
    def pytest_collection_modifyitems(self, items):
        def size(item):
            values = getattr(item, "callspec", argparse.Namespace(params={})).params.values()
            return math.prod(max(each, 1) for each in values if type(each) is int)

        by_test = collections.defaultdict(list)
        for item in sorted(items, key=size):
            by_test[item.originalname].append(item)
        items[:] = [item for cases in by_test.values() for item in cases[:OWN_CASES] if size(item) < 300_000]


def own_tests(name):
    file = f"test/transformers/test_{name.split('.')[1]}.py"
    assert not pytest.main(
        [file, "-xqk", "not dtensor", "-p", "no:cacheprovider", "-p", "no:randomly"], [SmallestCases()]
    )


def results(name, dtype, shape):
    kernel, args, _ = case(name, dtype, shape)
    args = [x.detach().npu().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    outputs = kernel(*(x.clone() if torch.is_tensor(x) else x for x in args))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    copies = [each.detach().cpu() for each in outputs]
    torch.autograd.backward(outputs, [torch.randn(each.shape).to(each) for each in outputs])
    return [*copies, *(x.grad.cpu() for x in args if torch.is_tensor(x) and x.grad is not None)]


def same_as(name, original):
    for (dtype, shape), expected in original.items():
        for ours, theirs in zip(results(name, dtype, shape), expected, strict=True):
            limit = 8 * torch.finfo(dtype).eps * theirs.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=limit, equal_nan=True)


def fails(run, *args):
    if (child := os.fork()) == 0:
        signal.alarm(SECONDS)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            run(*args)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="the operators whose names contain one of these")
    parser.add_argument("--each", type=int, default=6, help="mutants for each kernel")
    options = parser.parse_args()
    os.chdir(options.folder)
    sys.path[:0] = [str(Path("src").resolve()), str(Path.cwd())]
    warnings.simplefilter("ignore")
    nt.compat.install()
    from npu_testkit._sim.triton import switches

    importlib.import_module("test.utils")
    counts = collections.Counter()
    for name, *_ in liger_operators(torch.float32, *SMALL):
        if not any(part in name for part in options.only):
            continue
        try:
            with switches.watch() as seen:
                probe(name)
        except nt.MismatchError as error:
            print(f"UNCHANGED KERNEL FAILS {name}\n{error}", flush=True)
            counts["unchanged kernels that fail"] += 1
            continue
        if not options.each:
            continue
        original, has_tests = {}, not fails(own_tests, name)
        if not has_tests:
            print(f"The library's own tests fail or cannot start for the unchanged {name}", flush=True)
            counts["operators without own tests"] += 1
        for key in [*((torch.float32, shape) for shape in SHAPES), (torch.bfloat16, SHAPES[2])]:
            if not fails(results, name, *key):
                original[key] = results(name, *key)
        module = sys.modules[find(name).__self__.__module__]
        for kernel in (vars(module)[each] for each in sorted(seen.kernels & vars(module).keys())):
            while not hasattr(kernel, "src"):
                kernel = kernel.fn
            source = kernel.src
            counts["kernels"] += 1
            for kind, place, mutated in mutants(kernel, options.each):
                kernel._unsafe_update_src(mutated)
                killers = ["probes"] * fails(probe, name) + ["own tests"] * (has_tests and fails(own_tests, name))
                matters = bool(killers) or fails(same_as, name, original)
                counts.update(["mutants", *killers, *["change behaviour"] * matters])
                print(
                    f"{', '.join(killers) or ('SURVIVES' if matters else 'no change'):18}{kind:16}{place}", flush=True
                )
            kernel._unsafe_update_src(source)
    print(", ".join(f"{what}: {count}" for what, count in counts.items()))
    return int(counts["probes"] < 0.9 * counts["change behaviour"] or "unchanged kernels that fail" in counts)


if __name__ == "__main__":
    sys.exit(main())
