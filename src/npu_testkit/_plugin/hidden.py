"""Finding tests that never run, because a later definition in the same class or file takes their name."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def hidden_tests(path: Path) -> list[tuple[str, str]]:
    """Return the name of each hidden test, as in a node id, with a sentence on where it is."""
    try:
        module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # pytest reports such a file itself
        return []
    return list(_search(module.body, ""))


def _search(body: Sequence[ast.stmt], prefix: str) -> Iterator[tuple[str, str]]:
    latest: dict[str, _Definition] = {}
    for node in body:
        if isinstance(node, _Definition):
            earlier = latest.get(node.name)
            inherits = node.name in map(ast.unparse, getattr(node, "bases", ()))
            if earlier is not None and _is_test(earlier) and not inherits:
                yield f"{prefix}{node.name}", f"line {earlier.lineno} is hidden by line {node.lineno}, and never runs"
            latest[node.name] = node
        if isinstance(node, ast.ClassDef):
            yield from _search(node.body, f"{prefix}{node.name}::")
        elif isinstance(node, ast.If | ast.Try | ast.With):
            # Branches are alternatives, so each is searched alone.
            for branch in (node.body, getattr(node, "orelse", [])):
                yield from _search(branch, prefix)


def _is_test(node: _Definition) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(isinstance(member, _Definition) and _is_test(member) for member in node.body)
    return node.name.startswith("test")
