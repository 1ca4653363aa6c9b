"""The user's files: finding them without importing them, and digesting them."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from npu_testkit._golden.fingerprint import digest
from npu_testkit._golden.source import parse_file, spell_tree

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ROOT_MARKERS = ("pyproject.toml", "setup.py", ".git")


def find_module(name: str) -> str | None:
    """Return the file of a module, if this machine has one."""
    if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
        return str(file)
    top, *parts = name.split(".")
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        for part in parts:
            folders = list(spec.submodule_search_locations or ()) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
        return spec.origin if spec and spec.has_location else None
    return None


def imports(tree: ast.AST, package: str | None) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yield the name that each import statement binds, the module, and what is taken from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top, *rest = alias.name.split(".")
                yield (alias.asname, alias.name, ()) if alias.asname else (top, top, ())
                if rest:
                    yield "", alias.name, ()
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    yield alias.asname or alias.name, module, (alias.name,)
                    yield "", f"{module}.{alias.name}", ()


def definition_at(file: str, line: int) -> str:
    """Name the outermost function around a line, with its classes. The name is empty outside any function."""
    names: list[str] = []
    scope: ast.AST = parse_file(file)[0]
    while found := [node for node in _definitions(scope) if _first_line(node) <= line <= (node.end_lineno or 0)]:
        scope = found[0]
        names.append(found[0].name)
        if not isinstance(scope, ast.ClassDef):
            break
    return ".".join(names)


def statements_about(file: str, name: str) -> list[ast.AST]:
    """Return the definitions of that name, and the file's own statements that use it, as one that registers it does."""
    tree = parse_file(file)[0]
    found: list[ast.AST] = [tree]
    for part in name.split("."):
        found = [node for scope in found for node in _definitions(scope) if node.name == part]

    def uses(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == name if name else isinstance(node, ast.Lambda)

    statements = (node for node in tree.body if not isinstance(node, _DEFINITIONS))
    return found + [statement for statement in statements if any(map(uses, ast.walk(statement)))]


@functools.lru_cache(maxsize=1024)
def tree_digest(tree: ast.AST) -> str:
    """Digest source without its docstrings, comments and layout."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return digest(spell_tree(tree))


def file_digest(file: str) -> str:
    if file.endswith(".py"):
        return tree_digest(parse_file(file)[0])
    status = Path(file).stat()
    return _content_digest(file, status.st_mtime_ns, status.st_size)


def root_of(folder: Path) -> Path:
    marked = (parent for parent in (folder, *folder.parents) if any((parent / name).exists() for name in _ROOT_MARKERS))
    return next(marked, folder)


def is_data_file(file: Path, root: Path) -> bool:
    """Tell whether a file belongs to the project, and is neither code nor a tool's cache."""
    if not (file.is_relative_to(root) and file.is_file()) or file.suffix in (".py", ".pyc"):
        return False
    parts = file.relative_to(root).parts[:-1]
    return not any(part.startswith(".") or part.endswith(("-packages", "-info")) for part in parts)


@functools.cache
def _content_digest(file: str, modified: int, size: int) -> str:
    content = hashlib.sha256()
    with Path(file).open("rb") as stream:
        while block := stream.read(1 << 20):
            content.update(block)
    return content.hexdigest()


def _definitions(scope: ast.AST) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _DEFINITIONS):
            yield node
        elif not isinstance(node, ast.expr):
            yield from _definitions(node)


def _first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
