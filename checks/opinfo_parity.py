"""Calibrate `assert_parity` on PyTorch's OpInfo samples: false alarms on correct kernels, and a planted 2% error.

Each deterministic entry is checked in fp32, fp16 and bf16 with gradients, three ways: the operator against itself, its
decomposition (`torch._refs`, or else `torch._decomp`) against it, and the operator with its float outputs 2% too large.
An entry counts once for each dtype, and raises an alarm if any of its samples does. Exits 1 below a target.

Against itself an operator is given no reference. Where its own 16-bit formula overflows, that fails. A warning
of an ill-conditioned result has a row of its own. So has, as "not portable", a sample that the device refuses or
gives another dtype or shape: that failure is right, and checks/differential holds those rules to torch_npu.
Every alarm on a decomposition counts. Some are themselves wrong, and lose a gradient or
give NaN: the row "wrong in fp64" says how many `torch.testing.assert_close` also tells from the operator in fp64.

    python checks/opinfo_parity.py [--samples 3] [--shard 0/2] [--only softmax topk] [--verbose]
"""

import argparse
import collections
import functools
import sys
import warnings

import npu_testkit as nt

nt.device()

import torch  # noqa: E402
from torch._decomp import decomposition_table  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db, python_ref_db  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FALSE_ALARM_TARGET = 0.01
DETECTION_TARGET = 0.98


class Decomposing(TorchDispatchMode):
    """Runs the decomposition of each operator that has one, forward and backward, in place of its kernel."""

    def __init__(self):
        super().__init__()
        self.used = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in decomposition_table and not func.is_view and not func._schema.is_mutable:
            result = decomposition_table[func](*args, **kwargs)
            if result is not NotImplemented:
                self.used = True
                return result
        return func(*args, **kwargs)


def decomposed(op):
    """Return the operator with decompositions for kernels. Its backward runs under them too."""
    mode = Decomposing()

    def enter(*_):
        mode.__enter__()

    def leave(*_):
        mode.__exit__(None, None, None)

    def kernel(*args, **kwargs):
        with mode:
            result = op(*args, **kwargs)
        for node in {leaf.grad_fn for leaf in tensors_in(result) if leaf.grad_fn}:
            node.register_prehook(enter)
            node.register_hook(leave)
        return result

    return kernel, mode


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def planted(op):
    def enlarge(tensor):
        return tensor * 1.02 if tensor.is_floating_point() else tensor

    return lambda *args, **kwargs: tree_map_only(torch.Tensor, enlarge, op(*args, **kwargs))


def following_device(op):
    """Factories and `to` take a device, which OpInfo fills with "cpu"."""

    def call(*args, on, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = on.device
        return op(*(on.device if is_host(arg) else arg for arg in args), **kwargs)

    def is_host(value):
        return isinstance(value, (str, torch.device)) and str(value) == "cpu"

    return call


def verdict(kernel, op, args, kwargs):
    """Return the failure, the warning of an ill-conditioned result, or None for a pass."""
    try:
        nt.assert_parity(
            following_device(kernel),
            args,
            {**kwargs, "on": torch.zeros(1, dtype=torch.bool)},
            reference=None if kernel is op else following_device(op),
        )
    except (nt.MismatchError, nt.WeakCheckWarning, ValueError) as error:
        return error
    return None


def outputs_of(function, args, kwargs):
    """Return the outputs, or None if this cannot run forward and backward."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), (args, kwargs)
    )
    try:
        result = function(*args, **kwargs)
        if outputs := [tensor for tensor in tensors_in(result) if tensor.requires_grad]:
            torch.autograd.backward(outputs, [torch.ones_like(tensor) for tensor in outputs])
    except Exception:
        return None
    return [result] if isinstance(result, (int, float, complex)) else tensors_in(result) or None


def is_portable(op, args, kwargs, on_cpu):
    """Tell, without this library's checks, whether the device runs the call and gives the CPU's dtypes and shapes."""

    def forms(outputs):
        return [(tensor.dtype, tensor.shape) for tensor in tensors_in(outputs)]

    on_device = outputs_of(op, *tree_map_only(torch.Tensor, lambda tensor: tensor.to(nt.device()), (args, kwargs)))
    return on_device is not None and forms(on_device) == forms(on_cpu)


def differs_in_fp64(kernel, op, args, kwargs):
    """Tell, without this library, whether the kernel has other values, gradients or differentiable outputs."""

    def widen(tensor):
        wide = tensor.detach().to(torch.float64 if tensor.is_floating_point() else tensor.dtype)
        if tensor.layout == torch.strided and 0 not in tensor.stride():
            wide = torch.empty_strided(tensor.shape, tensor.stride(), dtype=wide.dtype).copy_(wide)
        return wide.requires_grad_(tensor.requires_grad)

    def results(function):
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, widen, (args, kwargs))
        outputs = tensors_in(function(*wide_args, **wide_kwargs))
        leaves = [tensor for tensor in tensors_in((wide_args, wide_kwargs)) if tensor.requires_grad]
        torch.manual_seed(0)
        if outputs[0].requires_grad:
            outputs[0].backward(torch.rand(outputs[0].shape).to(outputs[0].dtype))
        return (
            [each.requires_grad for each in outputs],
            outputs[0],
            [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves],
        )

    try:
        expected = results(op)
    except Exception:
        return False
    try:
        torch.testing.assert_close(results(kernel), expected, rtol=0.1, atol=1e-3, equal_nan=True)
    except Exception:
        return True
    return False


def is_deterministic(entry, args, kwargs):
    """OpInfo marks uninitialised outputs. Random operators are wrapped in a function that seeds, or move the stream."""
    if getattr(entry, "has_nondeterministic_output", False) or "empty" in entry.name:
        return False

    class Watch(TorchDispatchMode):
        drew = False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            before = torch.get_rng_state()
            result = func(*args, **(kwargs or {}))
            self.drew |= not torch.equal(before, torch.get_rng_state())
            return result

    with Watch() as watch:
        outputs_of(entry.op, args, kwargs)
    return not watch.drew


def has_float_result(outputs):
    dense = (tensor.to_dense() for tensor in outputs if isinstance(tensor, torch.Tensor) and tensor.is_floating_point())
    return any(((tensor != 0) & tensor.isfinite()).any() for tensor in dense)


def samples_of(entry, dtype, count):
    torch.manual_seed(0)
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=differentiable))
    chosen = (
        samples if len(samples) <= count else [samples[(2 * n + 1) * len(samples) // (2 * count)] for n in range(count)]
    )
    return [((sample.input, *sample.args), sample.kwargs) for sample in chosen]


@functools.cache
def python_refs():
    refs = {}
    for ref in python_ref_db:
        refs.setdefault((ref.torch_opinfo.name, ref.torch_opinfo.variant_test_name), ref.op)
    return refs


def decomposition_of(entry, args, kwargs):
    ref = python_refs().get((entry.name, entry.variant_test_name))
    if ref is not None and outputs_of(ref, args, kwargs) is not None:
        return ref
    kernel, mode = decomposed(entry.op)
    return kernel if outputs_of(kernel, args, kwargs) is not None and mode.used else None


def measure(entry, dtype, count):
    """Return, for each way that applies to the entry, the failure or None for each sample."""
    results = collections.defaultdict(list)
    for args, kwargs in samples_of(entry, dtype, count):
        outputs = outputs_of(entry.op, args, kwargs)
        if outputs is None:
            continue
        if not is_deterministic(entry, args, kwargs):
            return {}
        error = verdict(entry.op, entry.op, args, kwargs)
        is_apart = error is not None and not is_portable(entry.op, args, kwargs, outputs)
        results["not portable"].append(error if is_apart else None)
        if is_apart:
            continue
        is_warning = isinstance(error, nt.WeakCheckWarning)
        results["itself"].append(None if is_warning else error)
        results["warned"].append(error if is_warning else None)
        if kernel := decomposition_of(entry, args, kwargs):
            error = verdict(kernel, entry.op, args, kwargs)
            is_true = error is not None and differs_in_fp64(kernel, entry.op, args, kwargs)
            results["decomposition"].append(error)
            results["wrong in fp64"].append(error if is_true else None)
        if has_float_result(outputs) and results["itself"][-1] is None and not is_warning:
            results["planted"].append(verdict(planted(entry.op), entry.op, args, kwargs))
    return results


def by_value(error):
    """A planted error counts as caught only through its values, not because the product is a new tensor."""
    return isinstance(error, nt.MismatchError) and any(leaf.size for leaf in error.comparison.failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=3, help="samples for each entry and dtype, evenly spread")
    parser.add_argument("--shard", default="0/1", help="K/N: every Nth entry, from the Kth")
    parser.add_argument("--only", nargs="*", help="names of entries")
    parser.add_argument("--verbose", action="store_true", help="print each failure in full")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "(?s).*moves this result as far", nt.WeakCheckWarning)
    totals, wrong = collections.Counter(), collections.Counter()
    for entry in [entry for entry in op_db if not options.only or entry.name in options.only][shard::shards]:
        for label, dtype in DTYPES.items():
            if dtype not in entry.supported_dtypes("cpu"):
                continue
            for way, errors in measure(entry, dtype, options.samples).items():
                totals[way, label] += 1
                error = next((error for error in errors if error), None)
                if not all(map(by_value, errors)) if way == "planted" else error:
                    wrong[way, label] += 1
                    lines = ["missed"] if way == "planted" else str(error).splitlines()
                    text = "\n".join(lines) if options.verbose else " | ".join(lines[:2])
                    print(f"{way} {entry.full_name} {label}: {text}")
    print(f"\n{'kernel':<15}{'dtype':<7}{'entries':>8}{'wrong':>7}{'share':>8}")
    met = True
    for way in ("not portable", "itself", "warned", "decomposition", "wrong in fp64", "planted"):
        rows = {label: (totals[way, label], wrong[way, label]) for label in DTYPES if totals[way, label]}
        rows["all"] = total, count = sum(row[0] for row in rows.values()), sum(row[1] for row in rows.values())
        for label, (entries, bad) in rows.items():
            print(f"{way:<15}{label:<7}{entries:>8}{bad:>7}{bad / max(entries, 1):>8.2%}")
        if way == "planted":
            met &= count <= (1 - DETECTION_TARGET) * total
        elif way == "itself":
            met &= count < FALSE_ALARM_TARGET * max(total, 1)
    print(f"device: {nt.device()}; torch {torch.__version__}; targets {'met' if met else 'NOT met'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
