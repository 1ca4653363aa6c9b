"""The figures of the default standard as tensors, for checks that build on it."""

from __future__ import annotations

import numpy as np
import torch

from npu_testkit._compare import arrays, dtypes, scale
from npu_testkit._compare.rows import Scales
from npu_testkit._compare.standards.linear import figures


def typical_magnitudes(expected: torch.Tensor) -> torch.Tensor:
    """Return the scale that the default standard gives each element: float64, on the CPU, and broadcastable."""
    array = arrays.as_array(expected)
    assert array
    with np.errstate(all="ignore"):
        scales = Scales(array)
        by_line = scales.by_line()
    return torch.as_tensor(scales.floor if by_line is None else by_line, dtype=torch.float64, device="cpu")


def default_limits(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the error that the default standard allows each element of a result of `dtype`: float64, on the CPU.

    The standard also limits the root mean square of the errors over these limits, to `RMS_LIMIT`.
    """
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.zeros(expected.shape, dtype=torch.float64, device="cpu")
    rtol, of_scale, least = figures(dtypes.of_torch(dtype))
    wide = expected.detach().cpu().to(torch.complex128 if expected.is_complex() else torch.float64)
    return wide.abs().nan_to_num_(0, 0).mul_(rtol).add_(of_scale * typical_magnitudes(expected) + least)


def typical_magnitude(expected: torch.Tensor) -> float:
    """Return one scale for a whole tensor, which no mask or outlier moves. It reads only a sample."""
    array = arrays.as_array(expected)
    assert array
    with np.errstate(all="ignore"):
        return scale.typical_magnitude(array)
