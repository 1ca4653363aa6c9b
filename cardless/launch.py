"""What acl.c calls for each kernel. A kernel that is not computed fails, and is added to the log."""

import collections
import contextlib
import ctypes
import os
import struct
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

from cardless import LOG_VARIABLE, aclnn, aclop, composed, operands  # noqa: F401  # composed adds to aclnn

library = ctypes.CDLL("libascendcl.so")
launched = collections.deque(maxlen=1000)
"""The latest kernels: the name, whether it was computed, and the count of downloads before it."""
shapes_only = False
"""A kernel that is not computed does nothing, and succeeds. Only for a caller that never looks at values."""

_KEYS = torch._C.DispatchKeySet
_INCLUDED = _KEYS(torch._C.DispatchKey.BackendSelect)
_EXCLUDED = _KEYS(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastPrivateUse1)
_READERS = {
    "*": operands.read,
    "!": operands.read,
    "i": int,
    "n": lambda word: ctypes.c_int8(word).value,
    "b": lambda word: bool(word & 0xFF),
    "s": lambda word: ctypes.string_at(word).decode(),
    "t": lambda word: operands.Operand.from_address(word).tensor(),
}


def counter(name):
    return ctypes.c_int64.in_dll(library, f"cardless_{name}").value


def _newer(letters, function, words, reals):
    arguments, results, word, real = [], [], 0, 0
    for letter in letters:
        if letter in "fd":  # a float lies in the low half of its register
            arguments.append(struct.unpack_from(letter, struct.pack("d", reals[real]))[0])
            real += 1
            continue
        if letter in _READERS:
            arguments.append(_READERS[letter](words[word]))
        if letter in "!>?":
            results.append((words[word], letter == "?"))
        word += 1
    values = function(*arguments)
    for (address, resizes), value in zip(results, values if len(results) > 1 else [values] * len(results), strict=True):
        operands.write(address, value, resizes=resizes)


def _older(name, inputs, outputs, attributes):
    sources, targets = (operands.Operand.from_address(each).shape for each in (inputs, outputs))
    if name in aclop.FORMAT_CHANGES:
        source, target = (operands.Operand.from_address(each[0]) for each in (sources, targets))
        ctypes.memmove(target.data, source.data, min(source.bytes, target.bytes))
        return
    values = aclop.KERNELS[name](*operands.read(inputs), **operands.attributes(attributes))
    for address, value in zip(targets, values if isinstance(values, tuple) else [values], strict=True):
        operands.write(address, value, resizes=name in aclop.RESIZING)


def _compute(name, words, reals):
    """Return why the kernel was not computed, or None."""
    bare = name.removeprefix("aclnn")
    if bare not in (aclnn.KERNELS if name != bare else {*aclop.KERNELS, *aclop.FORMAT_CHANGES}):
        return name
    with contextlib.ExitStack() as stack:  # nothing that watches the device may see the CPU's work
        for context in (_disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False)):
            stack.enter_context(context)
        stack.enter_context(torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED))
        stack.enter_context(torch.no_grad())
        try:
            _newer(*aclnn.KERNELS[bare], words, reals) if name != bare else _older(name, *words[:3])
        except Exception as error:  # what the CPU refuses says nothing about a card
            return f"{name} ({type(error).__name__}: {' '.join(str(error).split())[:100]})"
    return None


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.POINTER(ctypes.c_double))
def _kernel(name, words, reals):
    try:
        problem = _compute(name.decode(), words, reals)
    except BaseException as interruption:  # ctypes would swallow it, and return anything
        problem = f"{name.decode()} ({type(interruption).__name__})"
    launched.append((name.decode(), problem is None, counter("downloads")))
    if problem is None or shapes_only:
        return 0
    with Path(os.environ[LOG_VARIABLE]).open("a") as log:
        print(problem, file=log)
    return 1


ctypes.c_void_p.in_dll(library, "cardless_kernel").value = ctypes.cast(_kernel, ctypes.c_void_p).value
