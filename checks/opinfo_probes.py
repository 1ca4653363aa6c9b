"""Run every probe on correct code, and count the false alarms and the crashes. Exits 1 below a target.

`modules` is torch's module_db and `operators` its OpInfo database: one sample of each entry and dtype, against itself.
Each entry runs in a process of its own, so that one which kills it, or does not end, is counted. An entry that does not
run on the CPU in that dtype, or draws random numbers, is left out. So is one whose plain input fails because the chip
saturates or refuses complex numbers, as the 310P does: that is a true difference. Both are counted apart.
NPU_TESTKIT_CHIP chooses the chip.

    python checks/opinfo_probes.py [modules] [operators] [--dtype fp32 fp16] [--shard 0/8] [--only conv2d] [--verbose]
"""

import argparse
import collections
import contextlib
import gc
import io
import itertools
import os
import signal
import sys
import traceback
import warnings

from opinfo_parity import DTYPES, following_device, is_deterministic, nt, op_db, outputs_of, samples_of, torch
from torch.testing._internal.common_modules import module_db

from npu_testkit._sim import state

TARGETS = {"modules": 0.0, "operators": 0.003}
MOST_SECONDS = 120
PASSED, LEFT_OUT, FALSE_ALARM, CHIP_DIFFERS = STATUSES = 0, 10, 11, 12


def operator_call(entry, dtype):
    if dtype not in entry.supported_dtypes("cpu"):
        return None
    for args, kwargs in samples_of(entry, dtype, 1):
        if outputs_of(entry.op, args, kwargs) is not None and is_deterministic(entry, args, kwargs):
            return following_device(entry.op), args, {**kwargs, "on": torch.zeros((), dtype=torch.bool)}
    return None


def module_call(entry, dtype):
    torch.manual_seed(0)
    samples = entry.module_inputs_func(entry, device="cpu", dtype=dtype, requires_grad=True, training=False)
    for sample in list(samples)[:1]:
        made, given = sample.constructor_input, sample.forward_input
        module = entry.module_cls(*made.args, **made.kwargs).to(dtype).eval()
        if outputs_of(module, given.args, given.kwargs) is not None:  # which also gives a lazy module its weights
            module.zero_grad()
            return module, given.args, given.kwargs
    return None


def how_the_chip_differs(call):
    """Say why the plain input fails, if the simulated chip is known to differ from the CPU there."""
    state.switches.overflowed = False
    try:
        nt.assert_parity(*call, probes=(), allow_cpu_fallback=True, allowances=[])
    except nt.MismatchError as error:
        if "do not support Complex dtype" in str(error):
            return "it refuses complex numbers"
        return "it saturates" * state.switches.overflowed
    return ""


def examine(make_call, label, verbose):
    if (call := make_call()) is None:
        return LEFT_OUT
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            nt.assert_parity(*call, probes="all", allow_cpu_fallback=True)
    except Exception as error:
        if "the plain input fails" in str(error) and (reason := how_the_chip_differs(call)):
            print(f"the chip differs on the plain input: {label}: {reason}", flush=True)
            return CHIP_DIFFERS
        text = str(error) if isinstance(error, nt.MismatchError) else traceback.format_exc()
        print(f"false alarm: {label}: {text if verbose else ' | '.join(text.splitlines()[:2])}", flush=True)
        return FALSE_ALARM
    if verbose:
        print(f"passed: {label}, in {sum(os.times()[:4]):.1f} s of CPU time", flush=True)
    return PASSED


def in_a_process(function, *args):
    sys.stdout.flush()
    if not (pid := os.fork()):
        signal.alarm(MOST_SECONDS)
        os._exit(function(*args))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", default=list(TARGETS), help="modules, operators, or both")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["fp32", "fp16"])
    parser.add_argument("--shard", default="0/1", help="K/N: every Nth entry, from the Kth")
    parser.add_argument("--only", nargs="+", help="names of entries")
    parser.add_argument("--verbose", action="store_true", help="print each entry, and each failure in full")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    warnings.simplefilter("ignore")
    nt.assert_parity(torch.mm, (torch.randn(2, 2, requires_grad=True),) * 2, probes="all")  # loads what all will need
    gc.freeze()  # or each child would copy the databases as it collects garbage
    databases = {"modules": (module_db, module_call), "operators": (op_db, operator_call)}
    met = True
    for name in options.sets:
        database, make = databases[name]
        entries = [entry for entry in database if not options.only or entry.name in options.only][shard::shards]
        counts = collections.Counter()
        for entry, dtype in itertools.product(entries, options.dtype):
            label = f"{getattr(entry, 'full_name', entry.name)} {dtype}"
            status = in_a_process(examine, lambda: make(entry, DTYPES[dtype]), label, options.verbose)  # noqa: B023
            counts[status if status in STATUSES else "killed"] += 1
            if status not in STATUSES:
                print(f"killed: {label}: exit status {status}")
        probed = counts.total() - counts[LEFT_OUT] - counts[CHIP_DIFFERS]
        print(
            f"{name}: {probed} probed, {counts[LEFT_OUT]} left out, {counts[CHIP_DIFFERS]} on which the chip differs, "
            f"{counts[FALSE_ALARM]} false alarms ({counts[FALSE_ALARM] / max(probed, 1):.2%}), "
            f"{counts['killed']} killed the process"
        )
        met &= counts[FALSE_ALARM] <= TARGETS[name] * probed and not counts["killed"]
    print(f"device: {torch.npu.get_device_name()}; torch {torch.__version__}; targets {'met' if met else 'NOT met'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
