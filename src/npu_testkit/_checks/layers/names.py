"""The names of a model's modules and weights: selecting some, and finding their counterparts."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Mapping

from torch import nn

from npu_testkit._compare.message import some

NameMap = Mapping[str, str] | Callable[[str], str]


def join(module: str, attribute: str) -> str:
    return f"{module}.{attribute}" if module else attribute


def all_names(model: nn.Module) -> list[str]:
    """Return the names of the modules, parameters and buffers. What is shared appears under each of its names."""
    tables = (model.named_modules, model.named_parameters, model.named_buffers)
    return [name for table in tables for name, _ in table(remove_duplicate=False)]


def select(model: nn.Module, patterns: Iterable[str] | str) -> set[str]:
    """Return the names of the modules that match a pattern, and of everything inside them.

    Raises:
        TypeError: A pattern is not a string.
        ValueError: A pattern matches no module, or there is none.
    """
    modules = [name for name, _ in model.named_modules()]
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"modules must hold names or patterns such as '*.mlp', not {type(pattern).__name__}")
        if not (matches := [name for name in modules if fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(f"modules has {pattern!r}, which matches no module; the model has {some(modules[1:])}")
        chosen.update(matches)
    if not chosen:
        raise ValueError("modules is empty; leave it out to record every module")
    return {name for name in all_names(model) if not chosen.isdisjoint(_prefixes(name))}


def counterparts(model: nn.Module, name_map: NameMap | None) -> dict[str, str]:
    """Return the reference's name for each of `all_names(model)`.

    Raises:
        TypeError: `name_map` is neither a mapping nor a function, or gives something other than a string.
        ValueError: It has a name that the model lacks, or gives two things one name.
    """
    names = all_names(model)
    if name_map is None:
        return {name: name for name in names}
    if isinstance(name_map, Mapping):
        if unknown := [repr(name) for name in name_map.keys() - set(names)]:
            raise ValueError(
                f"name_map has {some(sorted(unknown))}, which the model lacks; its keys are the model's names"
            )
    elif not callable(name_map):
        raise TypeError(f"name_map must be a dict or a function of a name, not {type(name_map).__name__}")
    owners = {"": ""}
    for name in filter(None, names):
        other = _renamed(name, name_map) if isinstance(name_map, Mapping) else _checked(name_map(name), name)
        # A wrapper, such as DistributedDataParallel's `module`, maps to the reference's root and has no row.
        if other and owners.setdefault(other, name) != name:
            raise ValueError(f"name_map gives both {owners[other]!r} and {name!r} the name {other!r}")
    found = {name: other for other, name in owners.items()}
    return {name: found.get(name, f"(the wrapped model) {name}") for name in names}


def _renamed(name: str, table: Mapping[str, str]) -> str:
    prefix = next((prefix for prefix in _prefixes(name) if prefix in table), None)
    if prefix is None:
        return name
    return f"{_checked(table[prefix], prefix)}.{name.removeprefix(prefix).lstrip('.')}".strip(".")


def _checked(other: object, name: str) -> str:
    if not isinstance(other, str):
        raise TypeError(f"name_map gives {other!r} for {name!r}, and a name is a string")
    return other


def _prefixes(name: str) -> list[str]:
    """Return a name and those of the modules around it, from the inside out."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]
