"""What `assert_parity` costs on operators with 1M elements, against the runs that any such check needs.

Those runs are the reference in higher precision, the CPU in the device's dtype, and the device: each on its own copy
of the inputs, forward and backward, with its results brought to the host. Times are the best of several, in CPU time.
"""

import contextlib
import io
import time

import torch
import torch.nn.functional as F

import npu_testkit as nt

SHAPE = (1024, 1024)
OPERATORS = {
    "add": (torch.add, [SHAPE, SHAPE]),
    "gelu": (F.gelu, [SHAPE]),
    "softmax": (lambda x: x.softmax(-1), [SHAPE]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b), [SHAPE, SHAPE[-1:], SHAPE[-1:]]),
    "matmul": (torch.matmul, [SHAPE, (1024, 64)]),
}
WIDER = {torch.float32: torch.float64, torch.float16: torch.float32}


def best(function, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def needed_runs(operator, inputs):
    dtype = inputs[0].dtype
    upstream = torch.randn(operator(*inputs).shape).to(dtype)

    def run():
        kept = []
        for device, precision in (("cpu", WIDER[dtype]), ("cpu", dtype), (nt.device(), dtype)):
            copies = [tensor.detach().to(device, precision, copy=True).requires_grad_() for tensor in inputs]
            output = operator(*copies)
            gradients = torch.autograd.grad(output, copies, upstream.to(device, precision, copy=True))
            kept.append([tensor.detach().cpu() for tensor in (output, *gradients)])

    return run


def row(name, dtype):
    operator, shapes = OPERATORS[name]
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    runs = best(needed_runs(operator, inputs), 7)
    plain = best(lambda: nt.assert_parity(operator, inputs), 7)
    with contextlib.redirect_stderr(io.StringIO()):
        probed = best(lambda: nt.assert_parity(operator, inputs, probes="all"), 2)
    label = str(dtype).removeprefix("torch.")
    times = f"{runs * 1e3:>9.1f}{plain * 1e3:>10.1f}{probed * 1e3:>9.0f}"
    return f"{name:<12}{label:<9}{times}{plain / runs:>12.2f}{probed / plain:>11.1f}"


def main():
    torch.manual_seed(0)
    print(f"device {nt.device()}; torch {torch.__version__}")
    print(f"{'operator':<12}{'dtype':<9}{'runs ms':>9}{'plain ms':>10}{'all ms':>9}{'plain/runs':>12}{'all/plain':>11}")
    for name in OPERATORS:
        for dtype in WIDER:
            print(row(name, dtype), flush=True)


if __name__ == "__main__":
    main()
