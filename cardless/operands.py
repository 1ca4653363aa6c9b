"""The operands that acl.c makes, as tensors over the same memory and as Python's values."""

import ctypes
import math

import torch

TENSOR, SCALAR, INTS, FLOATS, BOOLS, LIST, TEXT, INT, FLOAT = range(9)
_ELEMENTS = {INTS: ctypes.c_int64, FLOATS: ctypes.c_float, BOOLS: ctypes.c_bool, LIST: ctypes.c_int64}
_ELEMENTS |= {INT: ctypes.c_int64, FLOAT: ctypes.c_float}
_NUMBERED = """0 float32 1 float16 2 int8 3 int32 4 uint8 6 int16 7 uint16 8 uint32 9 int64 10 uint64 11 float64 12 bool
    16 complex64 17 complex128 27 bfloat16 33 complex32 35 float8_e5m2 36 float8_e4m3fn""".split()
DTYPES = {int(number): getattr(torch, name) for number, name in zip(_NUMBERED[::2], _NUMBERED[1::2], strict=True)}


class Operand(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "count", "dtype", "offset", "bytes", "data")),
        ("name", ctypes.c_char_p),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("items", "strides")),
        ("next", ctypes.c_int64),
    )

    @property
    def shape(self):
        return self.items[: self.count]

    def tensor(self):
        shape, dtype = self.shape, DTYPES[self.dtype]
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        strides = self.strides[: self.count] if self.strides else _row_major(shape)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return _memory(self.data + self.offset * dtype.itemsize, span, dtype).as_strided(shape, strides)

    def value(self):
        """Return it as a kernel computes with it: narrow floats become fp32."""
        address = ctypes.cast(self.items, ctypes.c_void_p).value
        if self.kind == TENSOR:
            if not self.data and 0 not in self.shape:  # an optional input that was left out
                return None
            tensor = self.tensor()
            return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        if self.kind == SCALAR:
            return _memory(address, 1, DTYPES[self.dtype]).item()
        if self.kind == TEXT:
            return ctypes.string_at(address).decode()
        items = list((_ELEMENTS[self.kind] * self.count).from_address(address))
        return list(map(read, items)) if self.kind == LIST else items[0] if self.kind in (INT, FLOAT) else items

    def write(self, value, *, resizes=False):
        """Store a result, rounded to this operand's dtype."""
        if self.kind == LIST:
            for address, each in zip(self.shape, value, strict=True):
                write(address, each, resizes=resizes)
        elif not isinstance(value, torch.Tensor):
            self.tensor().fill_(value)
        else:
            if resizes:
                self.count = value.dim()  # acl.c leaves room for two more dimensions
                for axis, stride in enumerate(_row_major(value.shape)):
                    self.items[axis] = value.shape[axis]
                    if self.strides:
                        self.strides[axis] = stride
            target = self.tensor()
            # Cloned, since it may be a view of the target.
            target.copy_(value.clone().reshape(target.shape) if value.numel() == target.numel() else value)


def _row_major(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _memory(address, count, dtype):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def read(address):
    return Operand.from_address(address).value() if address else None


def write(address, value, *, resizes=False):
    if address and value is not None:
        Operand.from_address(address).write(value, resizes=resizes)


def attributes(address):
    found = {}
    while address and (address := Operand.from_address(address).next):
        found.setdefault(Operand.from_address(address).name.decode(), read(address))
    return found
