"""Turning a `@triton.jit` function into a Python function that means the same, at the same lines of the same file."""

from __future__ import annotations

import ast
import inspect
from types import CellType, CodeType, FunctionType
from typing import Any

from triton import JITFunction

from npu_testkit._sim.triton import runtime
from npu_testkit._sim.triton.program import RUNTIME_NAME

_OPERATORS = dict(
    pair.split(":")
    for pair in """Add:add Sub:sub Mult:mul Div:truediv FloorDiv:floordiv Mod:mod Pow:pow LShift:lshift RShift:rshift
    BitAnd:and BitOr:or BitXor:xor MatMult:matmul Lt:lt LtE:le Gt:gt GtE:ge Eq:eq NotEq:ne Is:is IsNot:is_not In:in
    NotIn:not_in USub:neg UAdd:pos Invert:invert Not:not And:and Or:or""".split()
)
_ATOMICS = {f"atomic_{name}" for name in "add and cas max min or xchg xor".split()}
_NO_ARGUMENTS = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])


def jit_function(kernel: Any) -> JITFunction:
    """Under TRITON_INTERPRET=1, `triton.jit` returns an object that knows less about its function."""
    if isinstance(kernel, JITFunction):
        return kernel
    if "_npu_jit" not in vars(kernel):
        kernel._npu_jit = JITFunction(kernel.fn)
    return kernel._npu_jit


def python_function(kernel: JITFunction) -> FunctionType:
    source, function = vars(kernel).get("_npu_python", (None, None))
    if source is not kernel.src:
        source, function = kernel._npu_python = kernel.src, _rewrite(kernel)
    return function  # type: ignore[no-any-return]


def definition_line(kernel: JITFunction) -> tuple[int, int]:
    """Return the line and the column of the `def`."""
    lines, first = inspect.getsourcelines(kernel.fn)
    return next((first + i, line.index("def ")) for i, line in enumerate(lines) if line.lstrip().startswith("def "))


def _rewrite(kernel: JITFunction) -> FunctionType:
    original: FunctionType = kernel.fn
    definition: Any = ast.parse(kernel.src).body[0]
    line, column = definition_line(kernel)
    for node in ast.walk(ast.increment_lineno(definition, line - 1)):
        if isinstance(node, ast.expr | ast.stmt):
            node.col_offset, node.end_col_offset = node.col_offset + column, (node.end_col_offset or 0) + column
    definition.body = [_Rewriter().visit(statement) for statement in definition.body]
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    cells[RUNTIME_NAME] = CellType(runtime)
    # Compiled inside a function that is never run, so that those names stay free and no global is added.
    module: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    name, definition.name = definition.name, "<kernel>"
    module.body[0].body = [definition]
    outer = _inner_code(compile(ast.fix_missing_locations(module), original.__code__.co_filename, "exec"), "outer")
    code = _inner_code(outer, definition.name).replace(co_name=name)
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, name, original.__defaults__, closure)
    function.__kwdefaults__, function.__qualname__ = original.__kwdefaults__, original.__qualname__
    return function


def _inner_code(code: CodeType, name: str) -> CodeType:
    return next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)


def _call(helper: str, at: ast.AST, *args: ast.expr | str) -> ast.expr:
    callee = ast.Attribute(ast.Name(RUNTIME_NAME, ast.Load()), helper, ast.Load())
    return ast.copy_location(ast.Call(callee, [ast.Constant(x) if isinstance(x, str) else x for x in args], []), at)


def _name(operator: ast.AST) -> str:
    return _OPERATORS[type(operator).__name__]


class _Rewriter(ast.NodeTransformer):
    """Hands each expression to `runtime`."""

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        match node:
            case ast.BinOp(left, op, right):
                return _call("binary", node, _name(op), left, right)
            case ast.Compare(left, [comparison], [right]):
                return _call("binary", node, _name(comparison), left, right)
            case ast.UnaryOp(sign, operand):
                return _call("unary", node, _name(sign), operand)
            case ast.BoolOp(word, values):
                return _call("boolean", node, _name(word), *(ast.Lambda(_NO_ARGUMENTS, value) for value in values))
            case ast.Subscript(owner, index, ast.Load()):
                return _call("subscript", node, owner, index)
            case ast.Attribute(owner, "T" | "value" as name, ast.Load()):
                return _call("attribute", node, owner, name)
            case ast.Call(ast.Attribute(owner, name)):
                node.func = _call("method", node, owner, name)
            case ast.Call(callee):
                node.func = _call("function", node, callee)
            case ast.Expr(ast.Call(ast.Call(ast.Attribute(attr="method"), [_, ast.Constant(str(name))])) as call):
                if name in _ATOMICS:
                    call.keywords.append(ast.keyword("_is_used", ast.Constant(False)))
            case ast.While(test):
                node.test = _call("goes_on", test, test)
            case ast.If(test) | ast.IfExp(test):
                node.test = _call("truth", test, test)
            case ast.Assert(test, message):
                return ast.copy_location(ast.Expr(_call("device_assert", node, test, message or "")), node)
            case ast.Assign(targets, value):
                node.value = _call("unpacked" if isinstance(targets[0], ast.Tuple) else "assigned", value, value)
            case ast.AnnAssign(_, annotation, ast.expr() as value) if "constexpr" not in ast.unparse(annotation):
                node.value = _call("assigned", value, value)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                result = _call("binary", node, _name(op), ast.Name(name, ast.Load()), value)
                return ast.copy_location(ast.Assign([target], _call("assigned", node, result)), node)
        return node
