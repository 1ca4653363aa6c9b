"""Check the library beside a real torch_npu that cannot load, as on any machine without Ascend's runtime.

Run it in an environment of its own that holds torch, the matching torch-npu, pytest and this package.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = {
    "script.py": """
import npu_testkit as nt

cpu, npu = nt.create_common_tensor(["float16", "NZ", (17, 33)], -1, 1)
nt.assert_close(npu + npu, cpu + cpu)
print("computed on", npu.device)
""",
    "comparing.py": """
import npu_testkit as nt

nt.assert_close([1.0], [1.0])
print("compared")
""",
    "torch_second.py": """
import npu_testkit as nt
import torch

print("computed on", torch.ones(1, device=nt.device()).device)
""",
    "torch_first.py": """
try:
    import torch
except RuntimeError:
    import npu_testkit as nt

    nt.device()
""",
    "test_vendor_style.py": """
import torch
import torch_npu
from torch_npu.testing.testcase import TestCase, run_tests


class TestAdd(TestCase):
    def test_add(self):
        x = torch.rand(8)
        self.assertRtolEqual(x + x, (x.npu() + x.npu()).cpu())


if __name__ == "__main__":
    run_tests()
""",
    "test_torch_first.py": """
import torch


def test_add(npu_device):
    assert torch.ones(1, device=npu_device).item() == 1
""",
    "test_library_first.py": """
def test_device(npu_device):
    assert npu_device.type == "npu"
""",
}
EXPLAINED = ("libhccl.so", "CANN", "NPU_TESTKIT_DEVICE=sim")
# Python's arguments, NPU_TESTKIT_DEVICE, whether it must succeed, and what it must print.
TRIALS = (
    ("-c __import__('torch')", None, False, ("Failed to load the backend extension",)),
    ("script.py", None, False, EXPLAINED),
    ("script.py", "npu", False, EXPLAINED),
    ("script.py", "sim", True, ("computed on npu:0", "SIMULATED")),
    ("comparing.py", None, True, ("compared",)),
    ("torch_second.py", "sim", True, ("computed on npu:0", "SIMULATED")),
    ("torch_first.py", None, False, EXPLAINED[1:]),
    ("-m npu_testkit test_vendor_style.py", None, False, EXPLAINED),
    ("-m npu_testkit test_vendor_style.py", "sim", True, ("Ran 1 test", "SIMULATED")),
    ("-m npu_testkit doctor", None, False, EXPLAINED),
    ("-m npu_testkit doctor", "sim", True, ("No check failed on SIMULATED",)),
    ("-m pytest test_library_first.py", None, False, EXPLAINED),
    ("-m pytest test_torch_first.py", None, False, (*EXPLAINED, "--npu-device=sim")),
    ("-m pytest test_torch_first.py", "sim", True, ("1 simulated",)),
    ("-m pytest test_torch_first.py --npu-device=sim", None, True, ("1 simulated",)),
    ("-m pytest test_vendor_style.py --npu-compat", None, False, EXPLAINED),
    ("-m pytest test_vendor_style.py --npu-compat --npu-device=sim", None, True, ("1 simulated",)),
)


def main() -> int:
    ours = ("NPU_TESTKIT_DEVICE", "TORCH_DEVICE_BACKEND_AUTOLOAD")
    clean = {name: value for name, value in os.environ.items() if name not in ours}
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, source in FILES.items():
            Path(folder, name).write_text(source)
        for arguments, device, succeeds, phrases in TRIALS:
            environment = {**clean, ours[0]: device} if device else clean
            command = [sys.executable, *arguments.split()]
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
            output = done.stdout + done.stderr
            missing = [phrase for phrase in phrases if phrase not in output]
            held = (done.returncode == 0) == succeeds and not missing
            print(f"{'ok' if held else 'FAILED':7}device={device or 'unset':6}python {arguments}", flush=True)
            if not held:
                failures += 1
                print(f"exit {done.returncode}; missing {missing}\n{output}")
    print(f"{len(TRIALS) - failures} of {len(TRIALS)} hold")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
