"""A function's source, in a form that ignores layout, comments and the Python version, and the names that it reads."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

# `calls.append(1)` as a statement writes to a list and takes nothing from it. Other objects may: see `receivers`.
WRITERS = {"append", "add", "extend", "update", "insert", "clear", "write", "put"}
_Function = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class Source:
    text: str
    reads: tuple[tuple[str, ...], ...]
    """Names with the attributes taken from them: ("config", "scale"). Local names are among them."""
    global_names: frozenset[str]
    receivers: tuple[tuple[str, ...], ...]
    """The methods that it calls as statements, and that `reads` leaves out: ("optimizer", "update")."""
    node: _Function | None


def read_source(code: CodeType) -> Source:
    return _read_source(code, code.co_filename)  # equal code objects can come from different files


@functools.cache
def _read_source(code: CodeType, filename: str) -> Source:
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    global_names = frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    node = _definition(code, filename)
    if node is None:
        # Typed at a prompt, or edited since it was loaded. Bytecode is exact, but holds for one Python version.
        stored = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
        pairs = itertools.pairwise(steps)
        loads = {(a.argval, str(b.argval)) for a, b in pairs if a.opname in ("LOAD_DEREF", "LOAD_GLOBAL")}
        names = {name for name, following in loads if following not in WRITERS} - stored
        names |= {"self", "cls"} & set(code.co_varnames)
        writers = tuple(sorted(load for load in loads if load[1] in WRITERS))
        return Source(_bytecode(code), tuple((name,) for name in sorted(names)), global_names, writers, None)
    body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
    if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
        del body[0]
    reads = {chain for statement in body for chain in names_read(statement)}
    receivers = {chain for inner in ast.walk(node) if (chain := _receiver(inner))}
    return Source(spell_tree([node.args, body]), tuple(sorted(reads)), global_names, tuple(sorted(receivers)), node)


def _definition(code: CodeType, filename: str) -> _Function | None:
    tree, compiled = parse_file(filename)
    place = (code.co_name, code.co_firstlineno)
    nodes = [node for node in ast.walk(tree) if isinstance(node, _Function) and _place(node) == place]
    twins = {_bytecode(twin) for twin in nested_code(compiled) if (twin.co_name, twin.co_firstlineno) == place}
    rewritten = any("@pytest_ar" in inner.co_names for inner in nested_code(code))  # pytest rewrites assert statements
    return nodes[0] if len(nodes) == 1 and (rewritten or _bytecode(code) in twins) else None


def repeats_an_argument(frame: FrameType) -> bool:
    """Tell whether a frame is at a call such as `self.assertEqual(out[0], out[0])`."""
    return frame.f_lineno in _repeating_lines(parse_file(frame.f_code.co_filename)[0])


@functools.lru_cache(maxsize=16)
def _repeating_lines(tree: ast.Module) -> set[int]:
    lines: set[int] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [first, second, *_]) if name.startswith("assert"):
                if spell_tree(first) == spell_tree(second):
                    lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return lines


def parse_file(filename: str) -> tuple[ast.Module, CodeType]:
    linecache.checkcache(filename)
    return _parse("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> tuple[ast.Module, CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it loaded the file
            return ast.parse(text), compile(text, "<source>", "exec", dont_inherit=True)
    except SyntaxError:
        return _parse("")


def _place(node: _Function) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, first_line(node)


def first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _bytecode(code: CodeType) -> str:
    def spell(constant: object) -> str:
        if isinstance(constant, CodeType):
            return _bytecode(constant)
        return repr(sorted(map(repr, constant))) if isinstance(constant, frozenset) else repr(constant)

    return repr((code.co_code, code.co_names, code.co_varnames, code.co_freevars, [*map(spell, code.co_consts)]))


def spell_tree(node: object) -> str:
    """Like `ast.dump`, whose text changes between versions as empty fields come and go."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        parts = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
        return f"f{spell_tree(parts)}"
    if isinstance(node, ast.AST):
        fields = sorted((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
        return f"{type(node).__name__}({','.join(f'{name}={spell_tree(value)}' for name, value in fields)})"
    return f"[{','.join(map(spell_tree, node))}]" if isinstance(node, list) else ascii(node)


def names_read(node: ast.AST) -> Iterator[tuple[str, ...]]:
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and _receiver(node):
        for argument in (*call.args, *call.keywords):
            yield from names_read(argument)
        return
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load) and _chain(node.value):
        yield from names_read(node.slice)
        return
    if isinstance(node, ast.Name | ast.Attribute) and (chain := _chain(node)):
        if isinstance(node.ctx, ast.Load):
            yield chain
        return
    for child in ast.iter_child_nodes(node):
        yield from names_read(child)


def _receiver(node: ast.AST) -> tuple[str, ...]:
    chain = _chain(node.value.func) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else ()
    return chain if len(chain) > 1 and chain[-1] in WRITERS else ()


def _chain(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (start := _chain(node.value)):
        return (*start, node.attr)
    return ()
