"""Count the false alarms and the missed faults of `assert_parity` on the calibration set. Exits 1 below a target.

Each kernel and each fault is checked in three dtypes, against a naive and a careful reference. The set is a tuned
one. A fault that only warns counts as missed, a correct kernel that warns as a false alarm, and nothing is
reclassified.

    python -m checks.calibration [--seeds 1] [--only router] [--coarse] [--verbose]
"""

import argparse
import collections
import itertools
import sys
import warnings

import torch

import npu_testkit as nt
from checks.calibration import KERNELS
from checks.calibration.vector_units import approximated_functions

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FALSE_ALARM_TARGET, DETECTION_TARGET, GROSS = 0.005, 0.99, 0.1


def objection(function, args, reference, port=None):
    """Return the failure or the warning, or None for a silent pass."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", nt.WeakCheckWarning)
        try:
            nt.assert_parity(function, args, reference=reference, port=port)
        except (nt.MismatchError, nt.WeakCheckWarning) as error:
            return error
    return None


def size_of_fault(kernel, fault, args):
    """Return the largest relative RMS difference from the correct kernel, on the CPU and without this library."""

    def results(function):
        copies = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
        outputs = function(*copies)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs or ())
        if outputs and outputs[0].requires_grad:
            outputs[0].backward(torch.rand(outputs[0].shape, generator=torch.Generator().manual_seed(0)).to(outputs[0]))
        changes = [copy.double() - arg.double() for copy, arg in zip(copies, args, strict=True)]
        gradients = [torch.zeros_like(copy) if copy.grad is None else copy.grad for copy in copies]
        return [each.detach().double() for each in (*outputs, *changes, *gradients)]

    pairs = zip(results(kernel.version(fault)), results(kernel.version()), strict=True)
    return max(float(((wrong - right).norm() / right.norm()).nan_to_num()) for wrong, right in pairs)


def measure(names, seeds, verbose, port=None):
    counts = collections.Counter()
    for name, (label, dtype), seed in itertools.product(names, DTYPES.items(), seeds):
        kernel = KERNELS[name]
        torch.manual_seed(seed)
        args = kernel.inputs(dtype)
        for style, fault in itertools.product(("naive", "careful"), (None, *kernel.faults)):
            error = objection(kernel.version(fault), args, getattr(kernel, style), port)
            counts["faults" if fault else "correct"] += 1
            where = f"{name}, {label}, {style} reference, seed {seed}"
            if fault is None and error:
                counts["false alarms"] += 1
                print(f"false alarm: {where}: {error if verbose else ' | '.join(str(error).splitlines()[:2])}")
            elif fault and not isinstance(error, nt.MismatchError):
                size = size_of_fault(kernel, fault, args)
                counts["missed"] += 1
                counts["gross and silent"] += size > GROSS and error is None
                print(f"missed: {fault} ({size:.1%} off) in {where}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=KERNELS)
    parser.add_argument("--coarse", action="store_true", help="let exp, rsqrt, division and their kin err by 3 steps")
    parser.add_argument("--verbose", action="store_true", help="print each false alarm in full")
    options = parser.parse_args()
    names = options.only or list(KERNELS)
    counts = measure(names, options.seeds, options.verbose, approximated_functions if options.coarse else None)
    alarms, caught = counts["false alarms"] / counts["correct"], 1 - counts["missed"] / counts["faults"]
    print(f"{len(names)} of {len(KERNELS)} kernels, with {sum(len(KERNELS[name].faults) for name in names)} faults")
    print(f"false alarms: {counts['false alarms']} of {counts['correct']} ({alarms:.2%})")
    print(f"faults caught: {counts['faults'] - counts['missed']} of {counts['faults']} ({caught:.2%})")
    print(f"silent passes of a gross error: {counts['gross and silent']}")
    print(f"device: {nt.device()}; torch {torch.__version__}")
    return 0 if alarms < FALSE_ALARM_TARGET and caught >= DETECTION_TARGET and not counts["gross and silent"] else 1


if __name__ == "__main__":
    sys.exit(main())
