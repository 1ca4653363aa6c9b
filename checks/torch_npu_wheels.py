"""Check every torch_npu name and call that the library uses on hardware against the oldest and newest wheels.

The wheels are downloaded and read, never installed or imported. The uses are read from the library's source, so a new
one is checked without being listed here. Usage: python checks/torch_npu_wheels.py [WHEEL ...]
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import npu_testkit
from npu_testkit._device import fallbacks

REQUIREMENTS = ("torch-npu==2.6.0", "torch-npu")
SOURCE = Path(npu_testkit.__file__).parent
CALLERS = ("_device/ascend.py", "_device/backend.py", "_compat/common_*.py", "_plugin/watch.py")
# How those files spell the two modules, and the events that they make.
ROOTS = {
    r"(self\._)?torch_npu": "torch_npu",
    r"npu|(self\._)?module|.*\.get_device_module\(.*\)": "torch_npu.npu",
    r"start|end": "torch_npu.npu.Event",
}
REPLACED_MODULES = ("common_utils", "decorator", "common_distributed")
ABSENT_FROM_OLD_RELEASES = ("torch_npu.npu.matmul.cube_math_type",)  # their __getattr__ answers None
Parameter = inspect.Parameter


@dataclass(frozen=True, order=True)
class Use:
    name: str
    positional: int = -1  # -1 for an attribute that is only read
    keywords: tuple[str, ...] = ()


def uses() -> list[Use]:
    found = set()
    for path in (path for pattern in CALLERS for path in SOURCE.glob(pattern)):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and node not in inner and "." in (name := _qualified(node) or ""):
                call = calls.get(node)
                found.add(Use(name, len(call.args), tuple(word.arg for word in call.keywords)) if call else Use(name))
    return sorted(found)


def _qualified(node: ast.expr) -> str | None:
    for pattern, module in ROOTS.items():
        if re.fullmatch(pattern, ast.unparse(node)):
            return module
    parent = _qualified(node.value) if isinstance(node, ast.Attribute) else None
    return parent and f"{parent}.{node.attr}"


class Wheel:
    def __init__(self, path: Path) -> None:
        self.archive = zipfile.ZipFile(path)
        self.files = set(self.archive.namelist())

    @functools.cached_property
    def native(self) -> bytes:
        return self.archive.read("torch_npu/lib/libtorch_npu.so")

    def file_of(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        return next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in self.files), None)

    def find(self, dotted: str) -> ast.AST | str | None:
        """Return the definition of a name, or the name of the module that it is."""
        found, *rest = dotted.split(".")
        for name in rest:
            if isinstance(found, str):
                found = self._in_module(found, name)
            elif isinstance(found, ast.ClassDef):
                # A switch such as allow_hf32 is a string that the class's __getattr__ tests for.
                members = (node for node in ast.walk(found) if isinstance(node, ast.FunctionDef | ast.Constant))
                found = next(
                    (node for node in members if name == getattr(node, "name", getattr(node, "value", 0))), None
                )
            else:
                return None
        return found

    def _in_module(self, module: str, name: str, visited: tuple[str, ...] = ()) -> ast.AST | str | None:
        file = self.file_of(module)
        package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
        for node in reversed(ast.parse(self.archive.read(file)).body):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                return node
            if isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
                made_by = isinstance(node.value, ast.Call) and ast.unparse(node.value.func)
                return (made_by and self.find(f"{module}.{made_by}")) or node
            if isinstance(node, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names if origin not in (module, *visited) and self.file_of(origin) else ():
                    wanted = name if alias.name == "*" else (alias.asname or alias.name) == name and alias.name
                    if wanted and (found := self._in_module(origin, wanted, (module, *visited))):
                        return found
        return f"{module}.{name}" if self.file_of(f"{module}.{name}") else None

    def operator_signatures(self, name: str) -> Iterator[inspect.Signature]:
        """Yield the overloads of a custom operator, from the schemas in the native library."""
        for schema in re.findall(rb"\0(?:npu::)?%s(?:\.\w+)?\(([^\0]*?)\) -> " % name.encode(), self.native):
            kind, parameters = Parameter.POSITIONAL_OR_KEYWORD, []
            for field in schema.decode().split(", "):
                if field == "*":
                    kind = Parameter.KEYWORD_ONLY
                else:
                    word, has_default, _ = field.split()[-1].partition("=")
                    parameters.append(Parameter(word, kind, default=None if has_default else Parameter.empty))
            yield inspect.Signature(parameters)


def signature_of(node: ast.AST) -> inspect.Signature | None:
    """Return how a function, a method or a class is called."""
    if isinstance(node, ast.ClassDef):
        makers = [member for member in node.body if getattr(member, "name", "") in ("__new__", "__init__")]
        return signature_of(makers[0]) if makers else inspect.Signature()
    if not isinstance(node, ast.FunctionDef):
        return None
    spec = node.args
    names = [argument.arg for argument in (*spec.posonlyargs, *spec.args)]
    defaults = [Parameter.empty] * (len(names) - len(spec.defaults)) + [ast.unparse(value) for value in spec.defaults]
    parameters = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for name, default in zip(names, defaults, strict=True)
        if name not in ("self", "cls") or name != names[0] or not node.col_offset
    ]
    parameters += [Parameter(spec.vararg.arg, Parameter.VAR_POSITIONAL)] if spec.vararg else []
    for argument, default in zip(spec.kwonlyargs, spec.kw_defaults, strict=True):
        value = ast.unparse(default) if default else Parameter.empty
        parameters.append(Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=value))
    parameters += [Parameter(spec.kwarg.arg, Parameter.VAR_KEYWORD)] if spec.kwarg else []
    return inspect.Signature(parameters)


def check_use(wheel: Wheel, use: Use) -> str | None:
    if use.name.startswith("torch_npu._C."):
        return None if f"\0{use.name.rpartition('.')[2]}\0".encode() in wheel.native else "does not exist"
    if use.name in ABSENT_FROM_OLD_RELEASES and wheel.find(use.name.rpartition(".")[0] + ".__getattr__"):
        return None
    node = wheel.find(use.name)
    signatures = [signature_of(node)] if node else list(wheel.operator_signatures(use.name.removeprefix("torch_npu.")))
    if not signatures:
        return "does not exist"
    if use.positional < 0:
        return None
    for signature in filter(None, signatures):
        try:
            signature.bind(*range(use.positional), **dict.fromkeys(use.keywords))
        except TypeError:
            continue
        return None
    return (
        f"is called with {use.positional} arguments and {use.keywords}, but takes {' or '.join(map(str, signatures))}"
    )


def check_replacement(theirs: inspect.Signature, ours: inspect.Signature) -> str | None:
    def outline(signature: inspect.Signature, show: object) -> list[tuple[object, ...]]:
        return [
            (name, parameter.kind, None if parameter.default is Parameter.empty else show(parameter.default))
            for name, parameter in signature.parameters.items()
        ]

    return None if outline(theirs, str) == outline(ours, repr) else f"takes {theirs}, but ours takes {ours}"


def check(wheel: Wheel) -> Iterator[tuple[str, str | None]]:
    """Yield what was checked, with its problem if it has one."""
    for use in uses():
        yield use.name, check_use(wheel, use)
    for module in REPLACED_MODULES:
        ours = importlib.import_module(f"npu_testkit._compat.{module}")
        for name in ours.__all__:
            node = wheel.find(f"torch_npu.testing.{module}.{name}")
            if isinstance(node, ast.FunctionDef | ast.ClassDef):  # an older wheel lacks some
                problem = check_replacement(signature_of(node), inspect.signature(getattr(ours, name)))
                yield f"torch_npu.testing.{module}.{name}", problem
    before, _, after = fallbacks.WARNING.pattern.partition("([\\w:.]+)")
    # The compiler may keep the pieces of the warning apart.
    for text in (
        before,
        *after.partition("on the NPU")[::2],
        "cpu_fallback",
        "ALLOW_INTERNAL_FORMAT",
        "ACL_PRECISION_MODE",
    ):
        yield f"text: {text}", None if text.encode() in wheel.native else "is not in the native library"
    patches = wheel.archive.read("torch_npu/utils/_module.py")
    yield "torch.nn.Module.cast_weight", None if b"Module.cast_weight = " in patches else "is not added"


def main(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        for requirement in () if arguments else REQUIREMENTS:
            # 3.11 is the one Python for which both ends of the range have a wheel.
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.11", f"--dest={folder}"]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
        failures = 0
        for path in map(Path, arguments) if arguments else sorted(Path(folder).glob("*.whl")):
            results = list(check(Wheel(path)))
            problems = [f"  {name} {problem}" for name, problem in results if problem]
            print(f"{path.name}: {len(results) - len(problems)} of {len(results)} hold", *problems, sep="\n")
            failures += len(problems)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
