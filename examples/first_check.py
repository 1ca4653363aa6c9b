"""Check a kernel against the CPU: one that is right, and one with a planted fault."""

import torch

import npu_testkit as nt


def reference(x):
    return x.softmax(dim=-1)


def softmax(x):
    powers = (x - x.logsumexp(dim=-1, keepdim=True)).exp()
    return powers / powers.sum(dim=-1, keepdim=True)


def blocked_softmax(x):
    """Works in blocks of 16, and forgets the last, partial one."""
    whole = x.shape[-1] // 16 * 16
    return torch.cat([softmax(x[..., :whole]), torch.zeros_like(x[..., whole:])], dim=-1)


torch.manual_seed(0)
x = torch.randn(8, 64, requires_grad=True)  # a multiple of 16, so the fault does not show on this input

nt.assert_parity(softmax, (x,), reference=reference, probes="all")
print("softmax passes: outputs and gradients, in every layout, format, size and range of values\n")

try:
    nt.assert_parity(blocked_softmax, (x,), reference=reference, probes="all")
except nt.MismatchError as error:
    print(f"blocked_softmax fails, as it should:\n\n{error}")
else:
    raise SystemExit("the planted fault was not found")
