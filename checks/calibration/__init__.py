"""Correct kernels that are written another way than their references, and realistic faults in them."""

from checks.calibration import activations, attention, losses, norms, optimizers, products, quantizers, vector_units  # noqa: F401
from checks.calibration.registry import KERNELS

__all__ = ["KERNELS"]
