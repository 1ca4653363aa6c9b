"""The key of one call of a reference."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from npu_testkit._base.source import read_source
from npu_testkit._golden.fingerprint import Fingerprinter, digest

_DIGITS = 20


@dataclass(frozen=True)
class Key:
    """Names a file. The two digests are apart so that an entry that is stale can be told from one that is missing."""

    name: str
    arguments: str
    source: dict[str, str]
    """The digest of the function's own source, and of each global that it reads."""

    @property
    def stem(self) -> str:
        return f"{re.sub(r'[^A-Za-z0-9_]+', '_', self.name).strip('_')[-80:]}-{self.arguments[:_DIGITS]}"

    @property
    def prefix(self) -> str:
        return f"{self.stem}-{digest(sorted(self.source.items()))[:_DIGITS]}"

    def for_gradients(self, upstream: str) -> Key:
        return Key(f"{self.name}.backward", digest(self.arguments, upstream), self.source)


class Reference:
    """A callable, as `golden` sees it."""

    def __init__(self, function: Callable[..., Any], ignore: Collection[str]) -> None:
        self.function = function
        self.ignore = ignore
        self.changing: set[str] = set()  # what it was seen to change; a cache may be filled by its first call only
        inner = inspect.unwrap(getattr(function, "func", function))
        named = inner if hasattr(inner, "__name__") else type(inner)
        self.name = str(getattr(named, "__qualname__", named.__name__)).rpartition("<locals>.")[2]
        self._package = str(getattr(named, "__module__", "")).partition(".")[0]
        self.inner = inner if isinstance(inner, types.FunctionType) else None
        if self.inner is not None:
            read_source(self.inner.__code__)  # now, while the file still says what was loaded
        try:
            self._signature: inspect.Signature | None = inspect.signature(function)
        except ValueError:  # torch's built-in operators
            self._signature = None

    def fingerprinter(self, *, structure_only: bool = False) -> Fingerprinter:
        return Fingerprinter(self._package, self.ignore, structure_only=structure_only)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], object, list[object]]:
        """Return the arguments of the key by name, however they were passed; a method's `self`; the ignored ones."""
        if self._signature is None:
            named: dict[str, Any] = {"args": args, **dict(sorted(kwargs.items()))}
        else:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            named = dict(bound.arguments)
            for name, parameter in self._signature.parameters.items():
                if parameter.kind is parameter.VAR_KEYWORD:
                    named[name] = dict(sorted(named[name].items()))
        first = next(iter(named), "")
        # A TestCase is full of the runner's state, so of `self` only the attributes that the method reads count.
        is_owner = first in ("self", "cls") and self.inner and not isinstance(named[first], nn.Module | torch.Tensor)
        owner = named.pop(first) if is_owner else None
        ignored = [named.pop(name) for name in list(named) if name in self.ignore]
        return named, owner, ignored

    def key(self, arguments: dict[str, Any], owner: object, prints: Fingerprinter) -> Key:
        values = [(name, prints.value(value, f"argument {name}")) for name, value in arguments.items()]
        values.append(("default dtype", str(torch.get_default_dtype())))
        if torch.is_autocast_enabled("cpu"):
            values.append(("autocast", str(torch.get_autocast_dtype("cpu"))))
        source = {}
        if self.inner is not None and prints.is_users(self.inner):
            source["its source"] = digest(read_source(self.inner.__code__).text)
            for name, is_global, value in prints.dependencies(self.inner, owner):
                if is_global:
                    source[name] = value
                else:  # closures that one factory made differ as calls do
                    values.append((name, value))
        if self.function is not self.inner or not source:
            source["the callable"] = prints.value(self.function, self.name, captured=True)
        return Key(self.name, digest(values), source)
