"""The `golden` decorator."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar, overload

from npu_testkit._base import settings
from npu_testkit._execution.recorded import MARK
from npu_testkit._golden.call import Call
from npu_testkit._golden.key import Reference
from npu_testkit._golden.store import MODES, Store, mode_from_environment
from npu_testkit._storage.files import require_safetensors

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Mode = Literal["auto", "record", "replay"]


@overload
def golden(directory: Callable[_P, _R]) -> Callable[_P, _R]: ...
@overload
def golden(
    directory: str | os.PathLike[str] | None = None, *, mode: _Mode | None = None, ignore: Collection[str] = ()
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def golden(
    directory: str | os.PathLike[str] | Callable[..., Any] | None = None,
    *,
    mode: _Mode | None = None,
    ignore: Collection[str] = (),
) -> Any:
    """Record a slow or GPU-only reference once, and replay it anywhere.

    Each call is stored in a safetensors file of its own. It is replayed while nothing that it depended on has
    changed: the arguments, your own code that the function can reach or was seen to run, and the variables and
    files that this code reads. What cannot be checked is refused. Results come back on the CPU. Gradients
    and in-place changes to tensors are recorded too, so the function can be the `reference` of `assert_parity`.

    | Mode | Entry is there | Missing | Stale |
    |---|---|---|---|
    | `auto` | replayed | recorded | recorded, with a warning |
    | `replay` | replayed | error | error |
    | `record` | recorded again | recorded | recorded |

    Args:
        directory: Where the files go. The default is `goldens` beside the function's source file.
        mode: The default is `NPU_TESTKIT_GOLDEN`, read at each call, or else `auto`.
        ignore: Names of arguments, variables, modules and files that do not affect the result.

    Raises:
        ValueError: At a call: its entry is missing or stale in replay mode, or its file is damaged or foreign. Or it
            depends on something that cannot be watched.
        TypeError: At a call: an argument cannot go into a key, or the result cannot be stored.
        ImportError: At a call: safetensors, the extra `[golden]`, is not installed.
    """
    if mode is not None and not isinstance(mode, str):
        raise TypeError(f"golden: mode must be a string, not {type(mode).__name__}")
    fixed_mode = None if mode is None else settings.parse_choice(mode, MODES, "golden: mode")
    if isinstance(ignore, str) or not all(isinstance(name, str) for name in ignore):
        raise TypeError(f"golden: ignore must be a list of names, not {ignore!r}")
    if callable(directory):
        return _wrap(directory, None, fixed_mode, frozenset(ignore))
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise TypeError(f"golden: directory must be a path, not {type(directory).__name__}")
    return functools.partial(_wrap, directory=directory, mode=fixed_mode, ignore=frozenset(ignore))


def _wrap(function: Any, directory: str | os.PathLike[str] | None, mode: str | None, ignore: frozenset[str]) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrap(function.__func__, directory, mode, ignore))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"golden decorates a function, not {function!r}")
    reference = Reference(function, ignore)
    folder = (_beside(function) if directory is None else Path(directory).expanduser()).absolute()

    @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
    def replaying(*args: Any, **kwargs: Any) -> Any:
        require_safetensors()
        return Call(reference, Store(folder, mode or mode_from_environment()), args, kwargs).result()

    setattr(replaying, MARK, True)
    return replaying


def _beside(function: Callable[..., Any]) -> Path:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not Path(code.co_filename).is_file():
        raise ValueError(f"golden needs a directory, since {function!r} has no source file to keep its goldens beside")
    return Path(code.co_filename).parent / "goldens"
