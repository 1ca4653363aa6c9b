"""Tests that would never run, because a later definition in the same class or file takes their name."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Hidden(NamedTuple):
    """`owners` are the classes around it, and `by` is the line of the later definition."""

    owners: tuple[str, ...]
    node: _Definition
    by: int
    is_conditional: bool

    @property
    def name(self) -> str:
        return "::".join((*self.owners, self.node.name))

    def describe(self) -> str:
        return f"line {self.node.lineno} is hidden by line {self.by}"


def hidden_tests(path: Path) -> list[Hidden]:
    try:
        module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # the runner reports such a file itself
        return []
    return list(_search(module.body, ()))


def revive(module: ModuleType) -> None:
    """Define each hidden test again, with its line in its name."""
    file = getattr(module, "__file__", None) or ""
    found = hidden_tests(Path(file))
    for each in found:
        owner: Any = module
        for name in each.owners:
            owner = getattr(owner, name, None)
        is_in_hidden = any(other.node is not each.node and each.node in ast.walk(other.node) for other in found)
        if not (owner is None or each.is_conditional or is_in_hidden):
            for name, test in _defined_again(each.node, owner, module).items():
                setattr(owner, name, test)


def _defined_again(hidden: _Definition, owner: Any, module: ModuleType) -> dict[str, Any]:
    node, scope = copy.copy(hidden), dict[str, Any]()
    node.name = f"{node.name}_at_line_{node.lineno}"
    tree: Any = ast.parse("pass" if owner is module else f"class {owner.__name__}: pass")  # as decorators expect
    (tree if owner is module else tree.body[0]).body = [node]
    try:
        exec(compile(tree, str(module.__file__), "exec", dont_inherit=True), vars(module), scope)
    except Exception as error:
        return {f"test_at_line_{node.lineno}": lambda *_, error=error: _fail(error)}
    if owner is module:
        return scope
    tests = {name: test for name, test in vars(scope[owner.__name__]).items() if not name.startswith("__")}
    for function in map(inspect.unwrap, tests.values()):
        for cell in getattr(function, "__closure__", None) or ():  # for `super()`
            cell.cell_contents = owner if cell.cell_contents is scope[owner.__name__] else cell.cell_contents
    return tests


def _fail(error: Exception) -> None:
    raise AssertionError("A later test of the same name hides this one, which could not be defined again") from error


def _search(body: Sequence[ast.stmt], owners: tuple[str, ...], *, is_conditional: bool = False) -> Iterator[Hidden]:
    latest: dict[str, _Definition] = {}
    for node in body:
        if isinstance(node, _Definition):
            earlier = latest.get(node.name)
            inherits = node.name in map(ast.unparse, getattr(node, "bases", ()))
            if earlier is not None and _is_test(earlier) and not inherits:
                yield Hidden(owners, earlier, node.lineno, is_conditional)
            latest[node.name] = node
        if isinstance(node, ast.ClassDef):
            yield from _search(node.body, (*owners, node.name), is_conditional=is_conditional)
        elif isinstance(node, ast.If | ast.Try | ast.With):
            # Branches are alternatives, so each is searched alone.
            for branch in (node.body, getattr(node, "orelse", [])):
                yield from _search(branch, owners, is_conditional=True)


def _is_test(node: _Definition) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(isinstance(member, _Definition) and _is_test(member) for member in node.body)
    return node.name.startswith("test")
