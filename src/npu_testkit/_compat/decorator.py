"""The names of `torch_npu.testing.decorator`."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from npu_testkit._device.selection import backend
from npu_testkit._testing.wrapping import Target, Test, remove, rename, wrap

__all__ = ["Dtypes", "Formats", "feed_data", "instantiate_ops_tests", "instantiate_tests"]

Class = TypeVar("Class", bound=type)
_TAGS = {"dtype": "dtypes", "format": "formats"}


class _Tag:
    """Leaves the values of one axis on a test. Misuse is a RuntimeError, because existing tests expect that."""

    def __init__(self, axis: str, values: tuple[object, ...]) -> None:
        self._attribute, self.args = _TAGS[axis], values
        if not values:
            raise RuntimeError(f"No {self._attribute} given")

    def __call__(self, fn: Target) -> Target:
        vars(fn)[self._attribute] = self.args
        return fn


class Dtypes(_Tag):
    """Tag a test method with the dtypes for which `instantiate_tests` repeats it."""

    def __init__(self, *args: torch.dtype) -> None:
        super().__init__("dtype", args)
        if any(not isinstance(value, torch.dtype) for value in args):
            raise RuntimeError(f"Unknown dtype in {args}")


class Formats(_Tag):
    """Tag a test method with the storage formats for which `instantiate_tests` repeats it."""

    def __init__(self, *args: int | str) -> None:
        super().__init__("format", args)


def feed_data(func: Test, new_name: str, *args: object, **kwargs: object) -> Test:
    """Return a test method named `new_name` that calls `func` with these arguments."""

    @functools.wraps(func)
    def fed(self: object) -> object:
        return func(self, *args, **kwargs)

    return rename(fed, new_name, list(inspect.signature(func).parameters)[1:])


@overload
def instantiate_tests(arg: Class, **kwargs: object) -> Class: ...
@overload
def instantiate_tests(arg: None = None, **kwargs: object) -> Callable[[Class], Class]: ...
def instantiate_tests(arg: Class | None = None, **kwargs: object) -> Class | Callable[[Class], Class]:
    """Replace each method tagged by `Dtypes` or `Formats` with one per combination, such as `test_add_float16_29`.

    A `device` parameter receives the type of the device under test: "npu".

    Raises:
        TypeError: A tagged method has no parameter, or no single one, for its tag.
    """
    if arg is None:
        return instantiate_tests
    for name, test in _methods(arg):
        axes = {axis: getattr(test, tag) for axis, tag in _TAGS.items() if hasattr(test, tag)}
        if not axes and not name.startswith("test"):
            continue
        parameters = inspect.signature(test).parameters
        device = parameters.get("device")
        if not axes and (device is None or device.default is not device.empty):
            continue
        receivers = [_receiver(axis, parameters, name) for axis in axes]
        remove(arg, name)
        for values in itertools.product(*axes.values()):
            bound = dict(zip(receivers, values, strict=True))
            new_name = "_".join([name, *map(_label, values)])
            setattr(arg, new_name, _bind(test, new_name, bound, with_device=device is not None))
    return arg


def instantiate_ops_tests(op_db: Iterable[Any]) -> Callable[[Class], Class]:
    """Replace each test method with one per operator, dtype and format, passed as `op`, `dtype` and `npu_format`.

    An operator has `name`, `dtypesIfNPU`, `formats` and `get_decorators`. `Dtypes` and `Formats` override its own.
    """
    operators = list(op_db)

    def expand(cls: Class) -> Class:
        for name, test in _methods(cls):
            if not name.startswith("test_"):
                continue
            remove(cls, name)
            for op in operators:
                formats = test.formats if hasattr(test, "formats") else op.formats
                for dtype, layout in itertools.product(_op_dtypes(name, test, op), formats):
                    new_name = f"{name}_{op.name}_{_label(dtype)}_{_label(layout)}"
                    case = _bind(test, new_name, {"op": op, "dtype": dtype, "npu_format": layout}, with_device=False)
                    for decorate in op.get_decorators(cls.__name__, name, "cpu", dtype, {}):
                        case = decorate(case)
                    setattr(cls, new_name, case)
        return cls

    return expand


def _op_dtypes(name: str, test: Test, op: Any) -> Sequence[torch.dtype]:
    if "test_variant_consistency_eager" in name:  # one dtype is enough to compare an operator's variants
        return [torch.float32] if torch.float32 in op.dtypesIfNPU else list(op.dtypesIfNPU)[-1:]
    return list(test.dtypes if hasattr(test, "dtypes") else op.dtypesIfNPU)


def _methods(cls: type) -> list[tuple[str, Test]]:
    if not isinstance(cls, type):
        raise TypeError(f"only a class can have its tests instantiated, not {type(cls).__name__} {cls!r}")
    members = ((name, inspect.getattr_static(cls, name, None)) for name in dir(cls))
    return [(name, member) for name, member in members if inspect.isfunction(member)]


def _receiver(axis: str, parameters: Mapping[str, inspect.Parameter], test_name: str) -> str:
    for name in (axis, f"npu_{axis}"):
        if name in parameters:
            return name
    candidates = [name for name in parameters if axis in name]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return axis
    found = " and ".join(candidates) or "none"
    raise TypeError(f"{test_name} needs one parameter with {axis!r} in its name to receive the {axis}, but has {found}")


def _label(value: object) -> str:
    return str(value).removeprefix("torch.")


def _bind(test: Test, name: str, bound: Mapping[str, object], *, with_device: bool) -> Test:
    def arguments() -> Mapping[str, object]:
        return {**bound, "device": backend().device.type} if with_device else bound

    case = rename(wrap(test, arguments), name, {*bound, "device"} if with_device else bound)
    for tag in _TAGS.values():
        vars(case).pop(tag, None)  # or a subclass would expand it again
    return case
