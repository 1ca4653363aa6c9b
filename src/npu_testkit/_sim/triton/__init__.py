"""Triton kernels on the simulator. Only `hook` and `switches` can be imported without Triton."""
