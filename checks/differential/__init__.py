"""Calls from PyTorch's OpInfo database, forward and backward, on the real torch_npu and on the simulator.

Run it over the stand-in runtime: python -m cardless --chip 310P3 -- -m checks.differential
With `--stand-ins tests/operators`, the calls are those of torch_npu's own operators, with good and bad arguments.
Values are never compared. It fails if over 0.3% of the calls differ, or if one falls back to the CPU with no warning
on the simulator, or is refused only there.
"""
