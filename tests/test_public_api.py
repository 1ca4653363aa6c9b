"""What a release has shown to users keeps working.

public_api.txt is today's surface; `python -m tests.test_public_api` writes it again. released_api.txt is a copy of it
from the last release, and only a release may change that.
"""

import ast
import dataclasses
import enum
import inspect
import unittest
from pathlib import Path

import pytest

import npu_testkit as nt
from tests.processes import run_code

SNAPSHOT = Path(__file__).with_name("public_api.txt")
RELEASED = Path(__file__).with_name("released_api.txt")


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("npu_testkit")]
    names = {name for base in ours for name in vars(base) if name[0] != "_"}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted(name for name in names | fields if name[0] != "_")


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value):
        bases = [base.__name__ for base in (AssertionError, RuntimeError, UserWarning, unittest.TestCase)]
        yield f"class {name}({', '.join(base.__name__ for base in value.__mro__[1:] if base.__name__ in bases)})"
        for member in own_members(value):
            found = getattr(value, member, None)
            yield f"{name}.{member}{parameters(found) if inspect.isroutine(found) else ''}"
    else:
        yield f"{name}{parameters(value) if callable(value) else ''}"


def test_names_and_signatures_match_the_snapshot():
    assert list(describe("nt", nt)) == SNAPSHOT.read_text().splitlines()


def parse(signature):
    """Return the positional parameters in order, and the others, each with the source of its default."""
    found = ast.parse(f"def f({signature}: pass").body[0].args
    names = [f"{arg.arg}/" for arg in found.posonlyargs] + [arg.arg for arg in found.args]
    defaults = [None] * (len(names) - len(found.defaults)) + [ast.unparse(value) for value in found.defaults]
    others = {
        arg.arg: value and ast.unparse(value) for arg, value in zip(found.kwonlyargs, found.kw_defaults, strict=True)
    }
    others |= {stars: "" for stars, arg in (("*", found.vararg), ("**", found.kwarg)) if arg}
    return list(zip(names, defaults, strict=True)), others


def is_kept(released, current):
    """Whether every use of a released line still works: parameters may only be added, and with defaults."""
    if released in current:
        return True
    name, _, signature = released.partition("(")
    match = next((line for line in current if line.startswith(f"{name}(")), None)
    if match is None or not signature or name.startswith("class "):
        return False
    (old_positional, old_others), (positional, others) = parse(signature), parse(match.partition("(")[2])
    added = [*positional[len(old_positional) :], *(others.items() - old_others.items())]
    return (
        positional[: len(old_positional)] == old_positional
        and old_others.items() <= others.items()
        and all(default is not None for _, default in added)
    )


def test_every_released_name_and_parameter_is_kept():
    current = list(describe("nt", nt))
    assert [line for line in RELEASED.read_text().splitlines() if not is_kept(line, current)] == []


@pytest.mark.parametrize(
    "changed",
    [
        "nt.g(a, b=1, *, c=2)",
        "nt.f(a, *, c=2)",
        "nt.f(a, b=1)",
        "nt.f(a, /, b=1, *, c=2)",
        "nt.f(a, d=0, b=1, *, c=2)",
        "nt.f(a, b=1, *, c=3)",
        "nt.f(a, b=1, *, c=2, d)",
    ],
)
def test_a_change_that_breaks_callers_is_noticed(changed):
    assert is_kept("nt.f(a, b=1, *, c=2)", ["nt.f(a, b=1, e=0, *, d=None, c=2)"])
    assert not is_kept("nt.f(a, b=1, *, c=2)", [changed])


def test_importing_the_package_loads_no_torch():
    done = run_code("import sys, npu_testkit as nt; nt.Format.ND; print('torch' in sys.modules, 'TestCase' in dir(nt))")
    assert done.stdout.split() == ["False", "True"]


def test_unknown_names_raise_attribute_error():
    assert not hasattr(nt, "assert_closer")


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(describe("nt", nt)) + "\n")
