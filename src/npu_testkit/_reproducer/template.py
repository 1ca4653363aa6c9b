"""The fixed parts of a reproducer's script. Each helper goes only into the scripts that call it."""

HEAD = '''\
"""{title}

Found with torch {torch} on {device}.
Run `python reproduce.py [DEVICE]`. The exit status is 0 if the fault is gone.
"""

import functools
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

try:
    import torch_npu
except ImportError:
    torch_npu = None
DEVICE = torch.device(sys.argv[1] if sys.argv[1:] else {default})
STORED = load_file(Path(__file__).with_name("tensors.safetensors"))
PROBLEMS = []
'''

HELPERS = {
    "missing": """
def missing(what):
    sys.exit(f"Edit this script first, and put in {what}")
""",
    "unpickle": """
def unpickle(stored, parts):
    import io, pickle

    reader = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(parts.__getitem__)})
    return reader(io.BytesIO(bytes(stored.tolist()))).load()
""",
    "in_format": """
def in_format(tensor, format):
    if DEVICE.type != "npu":
        sys.exit("This failure needs an Ascend storage format, so it can be shown only on an npu device")
    torch.npu.config.allow_internal_format = True
    return torch_npu.npu_format_cast(tensor, format)
""",
    "check_surroundings": """
def check_surroundings(name, buffer, before, *views):
    after = buffer.cpu().clone()
    for view in views:
        after.as_strided(*view).copy_(before.as_strided(*view))
    if not torch.equal(after.view(torch.uint8), before.view(torch.uint8)):
        PROBLEMS.append(f"{name}: the call wrote outside the tensor")
""",
    "Allocations": '''
class Allocations(torch.utils._python_dispatch.TorchDispatchMode):
    """Fills uninitialised tensors with `poison`, and puts a guard band behind each new tensor."""

    def __init__(self, poison):
        super().__init__()
        self.poison, self.bands = poison, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace not in ("aten", "prims", "npu", "profiler"):  # look inside a custom operator
            key = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(DEVICE.type)))
            with self:
                return operator.redispatch(key, *args, **(kwargs or {}))
        new = operator(*args, **(kwargs or {}))
        is_new = isinstance(new, torch.Tensor) and not operator._schema.returns[0].alias_info
        if not (is_new and new.numel() and new.is_contiguous() and new.device.type == DEVICE.type):
            return new
        buffer = new.new_full((new.numel() + 4096,), self.poison if new.is_floating_point() else 85)
        self.bands.append((buffer[new.numel() :], buffer[new.numel() :].cpu().clone()))
        guarded = buffer[: new.numel()].view(new.shape)
        return guarded if "empty" in str(operator) else guarded.copy_(new)

    def check(self):
        if any(not torch.equal(now.cpu().view(torch.uint8), then.view(torch.uint8)) for now, then in self.bands):
            PROBLEMS.append("the call wrote past the end of a tensor that it allocated")
''',
    "check_sharing": """
def check_sharing(name, output, given, wanted):
    if (output.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()) != wanted:
        PROBLEMS.append(f"{name}: it must {'' if wanted else 'not '}share memory with an input")
""",
    "check": """
def check(name, actual, dtype, expected, limit):
    if actual is None:
        return PROBLEMS.append(f"{name}: missing")
    if not isinstance(actual, torch.Tensor):
        actual = torch.as_tensor(actual, dtype=dtype, device=DEVICE)
    if (actual.dtype, actual.shape) != (dtype, expected.shape):
        return PROBLEMS.append(f"{name}: {actual.dtype} {list(actual.shape)}, not {dtype} {list(expected.shape)}")
    actual = actual.detach().cpu().to_dense().to(expected.dtype)
    right = (actual == expected) | (actual.isnan() & expected.isnan()) | limit.isinf()
    if actual.is_floating_point() or actual.is_complex():
        right |= (actual - expected).abs() <= limit
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        PROBLEMS.append(f"{name}: {int((~right).sum())} elements are off; at {at}: {actual[at]}, not {expected[at]}")
""",
}

TAIL = """
print("\\n".join(dict.fromkeys(PROBLEMS)) or "passed", f"(on {DEVICE})")
sys.exit(1 if PROBLEMS else 0)
"""
