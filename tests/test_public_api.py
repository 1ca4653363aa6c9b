"""Whatever is public stays: a name or an argument may be added to the snapshot, never changed or taken out."""

import dataclasses
import enum
import inspect
import unittest
from pathlib import Path

import npu_testkit as nt
from tests.processes import run_code

SNAPSHOT = Path(__file__).with_name("public_api.txt")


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


def test_importing_the_package_loads_no_torch():
    done = run_code("import sys, npu_testkit as nt; nt.Format.ND; print('torch' in sys.modules, 'TestCase' in dir(nt))")
    assert done.stdout.split() == ["False", "True"]


def test_unknown_names_raise_attribute_error():
    assert not hasattr(nt, "assert_closer")
