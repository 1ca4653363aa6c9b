"""Ascend storage formats: their shapes and element orders, and casts on the device under test."""

from npu_testkit._device.loading import import_torch as _import_torch

_import_torch()

from npu_testkit._device.formats import cast, format_of  # noqa: E402
from npu_testkit._layout.blocking import pack, storage_shape, unpack  # noqa: E402

__all__ = ["cast", "format_of", "pack", "storage_shape", "unpack"]
