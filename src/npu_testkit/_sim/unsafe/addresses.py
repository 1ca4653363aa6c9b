"""Small reads and writes of raw memory."""

from __future__ import annotations

import ctypes

import torch

_DLPACK_EXTENSION_DEVICE = 12
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def set_card(capsule: object, card: int) -> None:
    """Make a DLPack capsule say that its bytes are on this card."""
    device_field = _capsule_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)  # after the data pointer
    (ctypes.c_int32 * 2).from_address(device_field)[:] = [_DLPACK_EXTENSION_DEVICE, card]


def add_reference(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """Return a storage's memory, which the caller must keep alive."""
    size = storage.nbytes()
    return memoryview((ctypes.c_char * size).from_address(storage.data_ptr()) if size else b"")
