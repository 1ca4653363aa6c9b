"""Run every probe on the calibration set and on the planted faults. Exits 1 on a false alarm or a missed fault.

Each correct kernel must pass under a contract of at most three keywords, and each of its faults must still fail.

    python -m checks.probe_calibration [kernels] [planted] [--dtype fp16] [--only router] [--verbose]
"""

import argparse
import collections
import contextlib
import functools
import io
import itertools
import sys
import warnings

import npu_testkit as nt
from checks.calibration import KERNELS
from checks.calibration.__main__ import DTYPES
from tests.parity.planted_faults import FAULTS

CONTRACTS = {
    # At x = 0, autograd gives clamp and abs one-sided slopes that do not add up to the function's.
    "stable_binary_cross_entropy": {"skip_probes": ["values: zeros", "values: tiny"]},
    # Its variance overflows in fp16, and so does the cube of rsqrt(eps) in the backward pass of a constant row.
    "layer_norm_in_16_bits": {"skip_probes": ["values", "sizes: one"]},
    # Autograd's gradient of 1 / (1 + exp(-x)) is NaN once exp overflows.
    "silu_by_approximated_exp": {"skip_probes": ["values: large"]},
    "silu_on_a_card": {"skip_probes": ["values: large"]},
    # Its reference takes the logarithm of a softmax in fp32, which has lost its digits just before it underflows.
    "log_softmax_backward": {"skip_probes": ["values: large"]},
    # exp(2x) - 1 cancels near zero.
    "tanh_on_a_card": {"skip_probes": ["values: tiny"]},
    # These multiply a NaN or an infinity by the zeros of a mask or of padding, where their references do not.
    "relu_network": {"skip_probes": ["values: inf"]},
    "convolution_by_columns": {"skip_probes": ["values: nan", "values: inf"]},
    "segment_sum": {"skip_probes": ["values: nan", "values: inf"]},
    # lerp makes a NaN of an infinite moment.
    "fused_lion": {"skip_probes": ["values: inf"]},
    "fused_adamw": {"skip_probes": ["values: inf"]},
    "fused_rmsprop": {"skip_probes": ["values: inf"]},
    # Tiny logits give equal distributions. Their divergence is rounding noise, in the reference too.
    "fused_divergence": {"skip_probes": ["values: tiny"]},
    # It keeps its scores in the input's dtype, where they overflow.
    "unfused_attention": {"skip_probes": ["values: large"]},
    # An empty batch: one reshapes with -1, and the other's NaN statistics reach the gradient of its weight.
    "grouped_query_attention": {"may_refuse": ["sizes: empty"]},
    "folded_batch_norm": {"skip_probes": ["sizes: empty"]},
}
"""By kernel, the keywords that it needs besides `inputs`."""


def failure(*args, **options):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            nt.assert_parity(*args, probes="all", **options)
    except nt.MismatchError as error:
        return error
    return None


def kernels(options):
    """Yield a label, whether the code is faulty, and its failure."""
    for name, dtype in itertools.product(KERNELS, options.dtype):
        if not options.only or name in options.only:
            kernel = KERNELS[name]
            contract = {"inputs": functools.partial(kernel.inputs, DTYPES[dtype]), **CONTRACTS.get(name, {})}
            assert len(contract) <= 3
            for fault in (None, *(() if options.no_faults else kernel.faults)):
                error = failure(kernel.version(fault), reference=kernel.careful, **contract)
                yield f"{name} {dtype} {fault or ''}", bool(fault), error


def planted(options):
    for name, fault in FAULTS.items():
        for broken in (False, *[True] * (not options.no_faults)) if not options.only or name in options.only else ():
            kernel = functools.partial(fault.kernel, broken)
            yield name, broken, failure(kernel, fault.inputs(), reference=fault.reference)


def main():
    sets = {"kernels": kernels, "planted": planted}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", default=list(sets), help="kernels, planted, or both")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--only", nargs="+", help="names of kernels or planted faults")
    parser.add_argument("--no-faults", action="store_true", help="check the correct code alone")
    parser.add_argument("--verbose", action="store_true", help="print each false alarm in full")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    met, checked = True, 0
    for name in options.sets:
        counts = collections.Counter()
        for label, is_faulty, error in sets[name](options):
            counts[is_faulty, error is not None] += 1
            if is_faulty and not error:
                print(f"missed: {label}", flush=True)
            elif error and not is_faulty:
                print(f"false alarm: {label}: {error if options.verbose else str(error).splitlines()[0]}", flush=True)
        correct, faults = (counts[faulty, False] + counts[faulty, True] for faulty in (False, True))
        print(f"{name}: {counts[False, False]} of {correct} correct pass; {counts[True, True]} of {faults} faults fail")
        met &= not (counts[False, True] or counts[True, False])
        checked += counts.total()
    if not checked:
        parser.error("no kernel or planted fault has such a name")
    print(f"device: {nt.device()}; targets {'met' if met else 'NOT met'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
