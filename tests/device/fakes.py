"""Stand-ins for the real torch_npu, on disk, for processes that must believe that it is installed."""

from pathlib import Path

WORKING = """
import os, sys, types
import torch

calls = []
allocations = 0
npu = types.ModuleType("torch_npu.npu")
npu.device_count = lambda: len(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0").split(","))
npu.is_available = lambda: True
npu.get_device_name = lambda index: "Ascend910B4"
npu.set_device = calls.append
npu.synchronize = npu.manual_seed_all = lambda *arguments: None
npu._is_in_bad_fork = lambda: False
npu.memory_stats = lambda: {"allocation.all.allocated": allocations}
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)

def _autoload(): ...
"""
BROKEN = 'raise ImportError("libhccl.so: cannot open shared object file")'


def install(folder, source):
    """Write a torch_npu that torch loads by itself, as it does the real one. Return the variables that reveal it."""
    files = {
        "torch_npu/__init__.py": source,
        "torch_npu/testing/__init__.py": "origin = 'vendor'",
        "torch_npu/testing/common_utils.py": "create_common_tensor = vendor_only = 'vendor'",
        "torch_npu/testing/other.py": "origin = 'vendor'",
        "torch_npu-9.9.dist-info/METADATA": "Name: torch_npu\nVersion: 9.9\n",
        "torch_npu-9.9.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
    }
    site = Path(folder, "site")
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    unset = ("NPU_TESTKIT_DEVICE", "TORCH_DEVICE_BACKEND_AUTOLOAD", "SET_NPU_DEVICE", "ASCEND_RT_VISIBLE_DEVICES")
    return {"PYTHONPATH": site, **dict.fromkeys(unset)}
