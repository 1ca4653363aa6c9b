"""Hold the simulator against the CPU over PyTorch's OpInfo database: fp32, HF32 off, forward and backward.

Each entry runs in a forked process, so that one that kills it is counted. The comparator is torch's, not ours.
"""

import argparse
import os
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

# These differ from the CPU in torch_npu's host code too, which checks/differential.py holds them to.
AS_ON_ASCEND = {
    *("to", "float_power", "native_batch_norm", "_native_batch_norm_legit"),
    *(f"nn.functional.{name}" for name in ("max_pool1d", "max_pool2d", "max_pool3d", "adaptive_max_pool3d")),
}
DIFFERS, CPU_REFUSES_ALL = 3, 4
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def place(value, device):
    """Copy a sample's argument, keeping its strides and offset."""
    if isinstance(value, torch.Tensor):
        copy = value.detach()
        if copy.layout == torch.strided:
            whole = torch.empty(0, dtype=copy.dtype).set_(copy.untyped_storage()).to(device, copy=True)
            copy = whole.as_strided(copy.shape, copy.stride(), copy.storage_offset())
        else:
            copy = copy.to(device, copy=True)
        return copy.requires_grad_(value.requires_grad)
    return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def run(entry, sample, device):
    """Return the outputs, and the gradients that a fixed random upstream gradient gives."""
    given, structure = pytree.tree_flatten(
        ((sample.input, *sample.args), sample.kwargs), lambda x: type(x) is torch.Size
    )
    placed = [place(value, device) for value in given]
    args, kwargs = pytree.tree_unflatten(placed, structure)
    if entry.name == "tensor_split":  # takes its indices on the host only
        args = (args[0], *sample.args)
    torch.manual_seed(0)
    outputs = pytree.tree_leaves(entry.op(*args, **kwargs))
    if entry.name in UNINITIALISED:
        return [torch.zeros_like(output) for output in outputs]
    leaves = [value for value in placed if isinstance(value, torch.Tensor) and value.requires_grad]
    roots = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
    roots = [root.to_dense() for root in roots]
    if not (leaves and roots):
        return outputs
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(root.shape, dtype=root.dtype, generator=generator).to(root.device) for root in roots]
    return [outputs, torch.autograd.grad(roots, leaves, upstream, allow_unused=True)]


def check(entry, samples):
    compared = 0
    for sample in list(entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd))[:samples]:
        try:
            expected = run(entry, sample, "cpu")
        except Exception:
            continue
        compared += 1
        try:
            actual = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, run(entry, sample, "npu"))
            torch.testing.assert_close(actual, expected, equal_nan=True)
        except Exception as error:
            print(f"{entry.full_name}: {type(error).__name__}: {' '.join(str(error).split())[:170]}", flush=True)
            return DIFFERS
    return 0 if compared else CPU_REFUSES_ALL


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these entries")
    parser.add_argument("--samples", type=int, help="at most this many samples an entry (default: all)")
    options = parser.parse_args()
    os.environ["NPU_TESTKIT_DEVICE"] = "sim"
    import npu_testkit as nt

    nt.device()
    from npu_testkit._sim.rules.randomness import HostGenerator, _Position

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    torch.npu.conv.allow_hf32 = False
    # Make the device's first draw the CPU's, so that random operators can be compared too.
    _Position.host_state = lambda position: HostGenerator().manual_seed(position.seed).get_state()
    torch.manual_seed(0)  # its first call imports much, which each fork would repeat
    entries = [entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")]
    outcomes, unexpected = [], []
    for entry in entries:
        if options.names and entry.full_name not in options.names:
            continue
        if (child := os.fork()) == 0:
            os._exit(check(entry, options.samples))
        outcomes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        if outcomes[-1] not in (0, DIFFERS, CPU_REFUSES_ALL):
            print(f"{entry.full_name}: the process died with status {outcomes[-1]}", flush=True)
        if outcomes[-1] == DIFFERS and entry.full_name not in AS_ON_ASCEND:
            unexpected.append(entry.full_name)
    passed, ran = outcomes.count(0), len(outcomes) - outcomes.count(CPU_REFUSES_ALL)
    died = ran - passed - outcomes.count(DIFFERS)
    print(f"simulated npu: {passed} of {ran} entries give the CPU's result ({100 * passed / ran:.1f}%); {died} died")
    print(f"differences that do not follow Ascend's rules: {', '.join(unexpected) or 'none'}")
    return int(bool(unexpected or died))


if __name__ == "__main__":
    sys.exit(main())
