"""The user's files: finding them without importing them, and digesting them."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from npu_testkit._base import user_code
from npu_testkit._base.source import first_line, parse_file, spell_tree
from npu_testkit._golden.fingerprint import digest

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_GOLDEN = re.compile(r".*(-[0-9a-f]{20}){2}(-[0-9a-f]{8})?\.safetensors")
_NO_DATA = re.compile(
    r"^/(dev|proc|sys)(/|$)|\.(pyc|partial)$"
    r"|/(\.git|\.\w+_cache|\.[nt]ox|\.hypothesis|\.DS_Store|__pycache__|node_modules|[^/]+-(packages|info))(/|$)"
)
_MOST_FILES = 10_000
_CLOCK_TICK = 2  # seconds, on the coarsest file systems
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
    while found := [node for node in _definitions(scope) if first_line(node) <= line <= (node.end_lineno or 0)]:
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


def path_digest(path: Path, ignore: Collection[str] = ()) -> str:
    """Digest a file, or all the files in a folder but its goldens and code. Empty if there is none.

    Raises:
        OverflowError: The folder holds too many.
    """
    if not path.is_dir():
        return _file_digest(path) if path.is_file() and not _GOLDEN.fullmatch(path.name) else ""
    found = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(name for name in folders if may_be_data(Path(folder, name)) and name not in ignore)
        found += [Path(folder, name) for name in sorted(names) if not (name.endswith(".py") or name in ignore)]
        if len(found) + len(folders) > _MOST_FILES or len(Path(folder).parts) > _MOST_FILES // 100:
            raise OverflowError(f"a folder with more than {_MOST_FILES:,} files")
    contents = [(each.relative_to(path).as_posix(), path_digest(each)) for each in found if may_be_data(each)]
    return digest(contents) if (contents := [each for each in contents if each[1]]) else ""


def _file_digest(file: Path) -> str:
    if file.suffix == ".py":
        return tree_digest(parse_file(str(file))[0])
    status = file.stat()
    is_settled = time.time() - status.st_ctime > _CLOCK_TICK  # else a second write may keep the same times
    read = _content_digest if is_settled else _content_digest.__wrapped__
    return read(file, (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size))


def relative(file: str | Path, folder: Path) -> str:
    """Return the way from a folder to a file; empty if that is outside the project."""
    path = Path(file).resolve()
    return Path(os.path.relpath(path, folder)).as_posix() if path.is_relative_to(root_of(folder)) else ""


def root_of(folder: Path) -> Path:
    marked = (parent for parent in (folder, *folder.parents) if any((parent / name).exists() for name in _ROOT_MARKERS))
    return next(marked, folder)


def may_be_data(path: Path) -> bool:
    """Tell whether a file or folder is neither the system's, nor a library's, nor a tool's cache."""
    text = path.as_posix()
    return not (_NO_DATA.search(text) or user_code.is_pythons(text) or (path / "pyvenv.cfg").exists())


@functools.cache
def _content_digest(file: Path, _version: object) -> str:
    content = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            content.update(block)
    return content.hexdigest()


def _definitions(scope: ast.AST) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _DEFINITIONS):
            yield node
        elif not isinstance(node, ast.expr):
            yield from _definitions(node)
