"""Serving `torch_npu.X` and `torch.ops.npu.X` from stand-ins, the built-in ones and the user's.

An operator is defined when it is first asked for, so that starting the device does not pay for all of them.
The rest of the simulator is imported late, since `stand_in` is also used where no simulator may or can start.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from npu_testkit._sim.operators import catalogue, dtypes, schemas
from npu_testkit._sim.operators.catalogue import Operator
from npu_testkit._sim.package import missing as missing_names

_Body = TypeVar("_Body", bound=Callable[..., Any])

_NAME = re.compile(r"[A-Za-z_]\w*|[A-Za-z_]\w*::[A-Za-z_]\w*(\.\w+)?")
_FORMAT_OPERATORS = {"npu_format_cast", "npu_format_cast_", "get_npu_format", "empty_with_format", "get_storage_size"}

_NAMESPACES = "npu", "atb"

_users: dict[str, Operator] = {}
_forwarders: dict[str, _Forwarder] = {}
_libraries: list[torch.library.Library] = []  # a definition lasts as long as its library
_being_defined: set[str] = set()  # torch looks a name up while it defines it
_lock = threading.RLock()


@overload
def stand_in(
    target: _Body, /, *, name: str | None = None, schema: str | None = None, differentiable: bool = True
) -> _Body: ...
@overload
def stand_in(
    target: str | None = None, /, *, name: str | None = None, schema: str | None = None, differentiable: bool = True
) -> Callable[[_Body], _Body]: ...
def stand_in(
    target: Callable[..., Any] | str | None = None,
    /,
    *,
    name: str | None = None,
    schema: str | None = None,
    differentiable: bool = True,
) -> Any:
    """Give the simulator a CPU body for an operator.

    The body receives CPU tensors in the caller's dtypes. Its results, and its changes to its arguments, go back to
    the device. It may be registered before or after the device starts, and replaces any earlier body of that name.
    A card never runs it; there it is the CPU reference in checks of operators, recordings and training.

    Examples:
        >>> @nt.sim.stand_in
        ... def npu_double(x):
        ...     return x * 2

    Args:
        target: The body, or the operator's name.
        name: The operator's name, by default the body's. A plain name becomes `torch_npu.<name>` and
            `torch.ops.npu.<name>`. A name such as "aten::foo.out" or "mylib::op" gives a device kernel to an operator
            that torch already knows, and whose gradient torch already defines.
        schema: The signature of a `torch_npu` operator in torch's notation, such as "(Tensor x, int n=1) -> Tensor".
            With it, torch checks the arguments and fills in defaults.
        differentiable: Whether a `torch_npu` operator has a gradient, which autograd then derives from the body.

    Returns:
        The body, unchanged; or a decorator if no body was given.

    Raises:
        TypeError: The body cannot be called, or an option has the wrong type.
        ValueError: The name or the schema is malformed, or torch does not know an operator named with "::".
    """
    if isinstance(target, str):
        if name is not None:
            raise TypeError(f"stand_in got two names, {target!r} and {name!r}")
        target, name = None, target
    for option, value in (("name", name), ("schema", schema)):
        if not isinstance(value, str | None):
            raise TypeError(f"{option} must be a string, not {type(value).__name__}")

    def register(body: _Body) -> _Body:
        if not callable(body):
            raise TypeError(f"stand_in takes a function or an operator's name, not {type(body).__name__}")
        key = _checked_name(getattr(body, "__name__", "") if name is None else name)
        if "::" in key and (schema is not None or not differentiable):
            raise ValueError(f"{key} takes its schema and gradient from torch; leave out schema and differentiable")
        signatures = {} if schema is None else {"": schemas.checked(key, schema)}
        operator = Operator(key, body, differentiable=differentiable, mutates=None, signatures=lambda: signatures)
        with _lock:
            if isinstance(torch.ops.npu, _Namespace):
                _activate(operator)
            _users[key] = operator
        return body

    return register if target is None else register(target)


def _checked_name(text: str) -> str:
    name = re.sub(r"^(npu::|torch_npu\.|torch\.ops\.npu\.)", "", text)
    if not _NAME.fullmatch(name):
        raise ValueError(f"{text!r} is no operator's name; pass one such as name='npu_foo' or name='mylib::foo'")
    if name in _FORMAT_OPERATORS:
        raise ValueError(f"{name} works on the simulator's own storage, so a CPU body cannot replace it")
    if "::" in name:
        qualified, _, overload_name = name.removesuffix(".default").partition(".")
        known = [schema.overload_name for schema in torch._C._jit_get_schemas_for_operator(qualified)]
        if overload_name not in known:
            hint = f"its overloads are {', '.join(each or 'default' for each in known)}" if known else "define it first"
            raise ValueError(f"torch knows no operator {name}; {hint}")
    return name


def _activate(operator: Operator) -> None:
    if "::" in operator.name:
        from npu_testkit._sim import dispatch

        dispatch.register_host_body(operator.name.removesuffix(".default"), operator.body)
    else:
        for namespace in _NAMESPACES:
            vars(getattr(torch.ops, namespace)).pop(operator.name, None)


def _is_defined(namespace: str, name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"))


def _define(home: str, operator: Operator) -> Callable[..., Any]:
    """Return the operator as torch serves it, or as a plain function if it has no schema."""
    from npu_testkit._sim import tracing
    from npu_testkit._sim.operators import calling, compiling

    tracing.hide(calling.call)
    signatures = operator.signatures()
    if not signatures:
        function: Any = functools.partial(calling.call, operator)
        function.default = function
        return functools.update_wrapper(function, operator.body, updated=())
    # Removing a definition would leave dangling handles in torch, so a replacement is defined elsewhere.
    namespace = f"npu_stand_in_{len(_libraries)}" if _is_defined(home, operator.name) else home
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    names = {overload_name: f"{operator.name}.{overload_name}".removesuffix(".") for overload_name in signatures}
    for overload_name, signature in signatures.items():
        library.define(names[overload_name] + signature)
    packet: Callable[..., Any] = getattr(getattr(torch.ops, namespace), operator.name)
    is_users = operator is _users.get(operator.name)  # whose own defaults need not be the schema's
    for overload_name, name in names.items():
        overload = getattr(packet, overload_name or "default")
        compiling.register(library, name, operator, overload, calling.kernel_for(operator, overload, is_users))
    return packet


def _find(name: str) -> Operator | None:
    return _users.get(name) or (None if name.startswith("__") else catalogue.built_in().get(name))


def cpu_reference(name: str) -> Callable[..., Any] | None:
    """Return the stand-in for `torch.ops.npu.<name>` as a function on CPU tensors. It starts no simulator."""
    operator = _find(name)
    return None if operator is None else operator.run


class _Namespace(torch._ops._OpNamespace):
    """What `torch.ops.npu` and `torch.ops.atb` are once the simulator has started."""

    def __getattr__(self, name: str) -> Any:
        with _lock:
            if name in _FORMAT_OPERATORS or name in _being_defined:
                return super().__getattr__(name)
            operator = _find(name)
            if operator is None or (name not in _users and schemas.namespace_of(name) != self.name):
                if not _is_defined(self.name, name):
                    raise missing(name)
                return super().__getattr__(name)
            if name not in vars(self):
                _being_defined.add(name)
                try:
                    setattr(self, name, _define(self.name, operator))
                finally:
                    _being_defined.remove(name)
            return vars(self)[name]


def install() -> None:
    """Make `torch.ops.npu.X` exist, and put the stand-ins that were registered early into effect."""
    with _lock:
        for namespace in _NAMESPACES:
            getattr(torch.ops, namespace).__class__ = _Namespace
        for operator in _users.values():
            _activate(operator)


class _Forwarder:
    """What `torch_npu.<name>` is. It stays valid when its stand-in is replaced."""

    def __init__(self, name: str) -> None:
        self.__name__ = self.__qualname__ = name
        self._namespace = schemas.namespace_of(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(torch.ops, self._namespace), self.__name__)(*args, **kwargs)

    def __getattr__(self, overload_name: str) -> Any:
        if overload_name.startswith("_"):
            raise AttributeError(overload_name)
        return getattr(getattr(getattr(torch.ops, self._namespace), self.__name__), overload_name)

    def __repr__(self) -> str:
        return f"<simulated torch_npu.{self.__name__}>"


def _module_of(name: str) -> str:
    """torch_npu keeps ATB's newer operators in a module of their own."""
    return "torch_npu.atb" if schemas.namespace_of(name) == "atb" and not name.startswith("_") else "torch_npu"


def lookup(name: str, module: str = "torch_npu") -> Callable[..., Any] | int | None:
    """Return `<module>.<name>` if it is an operator with a stand-in or one of the dtype constants."""
    if name not in _users and _module_of(name) != module:
        return None
    if name in dtypes.CONSTANTS:
        return dtypes.CONSTANTS[name]
    return _forwarders.setdefault(name, _Forwarder(name)) if _find(name) else None


def names() -> list[str]:
    """Return every name that `lookup` serves in torch_npu itself."""
    built_in = (name for name in catalogue.built_in() if _module_of(name) == "torch_npu")
    return sorted({*dtypes.CONSTANTS, *built_in, *(name for name in _users if "::" not in name)})


def define_atb_operators() -> None:
    for name in catalogue.built_in():
        if schemas.namespace_of(name) == "atb":
            getattr(torch.ops.atb, name)


def missing(name: str) -> Exception:
    """Return the error for a name that the simulated torch_npu lacks."""
    return missing_names.error("torch_npu", name, () if name.startswith("__") else names())
