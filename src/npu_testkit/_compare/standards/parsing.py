"""Reading a standard from text such as `allclose(rtol=1e-3, atol=1e-3)`. The text is never run as code."""

from __future__ import annotations

import ast
import contextlib
import difflib
import functools
import inspect
import math
import os
import re

from npu_testkit._base import settings
from npu_testkit._compare.standard import Standard
from npu_testkit._compare.standards import catalog

_FUNCTIONS = {
    name: function
    for name, function in catalog.FUNCTIONS.items()
    if function not in (catalog.per_output, catalog.custom)
}
_FORM = re.compile(r"(?:(?:nt\.|npu_testkit\.)?standards\.)?([\w-]+) ?(\(.*\))?", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "none": None}


def project_default() -> Standard:
    """Return the standard for checks that name none."""
    return parse_standard(os.environ.get(settings.STANDARD_VARIABLE, ""), settings.STANDARD_VARIABLE)


def is_project_default(standard: Standard) -> bool:
    """Tell whether a standard comes from the setting. A setting that cannot be read is reported where it is used."""
    with contextlib.suppress(ValueError):
        return bool(settings.read(settings.STANDARD_VARIABLE)) and standard is project_default()
    return False


@functools.lru_cache(maxsize=16)
def parse_standard(text: str, source: str) -> Standard:
    """Return the standard that `text` spells; the default for no text. `source` names the setting in the error."""
    try:
        return _parse(" ".join(text.split()).strip("'\" ") or "default")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{source} is {text!r}: {error}") from None


def _parse(text: str) -> Standard:
    malformed = ValueError("write one function of npu_testkit.standards, such as allclose(rtol=1e-3, atol=1e-3)")
    if not (form := _FORM.fullmatch(text)):
        raise malformed
    name = form[1].lower().replace("-", "_")
    if name not in _FUNCTIONS:
        guess = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(name, _FUNCTIONS, 1))
        raise ValueError(f"{name} is no standard for a project{guess}; valid values are {', '.join(_FUNCTIONS)}")
    try:
        call = ast.parse(name + (form[2] or "()"), mode="eval").body
    except SyntaxError:
        raise malformed from None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise malformed
    keywords = {str(keyword.arg).lower(): _value(keyword.value) for keyword in call.keywords}
    if len(keywords) < len(call.keywords):
        raise ValueError("an argument is given twice")
    arguments, signature = [_value(argument) for argument in call.args], inspect.signature(_FUNCTIONS[name])
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"{error}; {name} takes {', '.join(signature.parameters) or 'no arguments'}") from None
    return _FUNCTIONS[name](*arguments, **keywords)


def _value(node: ast.expr) -> object:
    """Return a number, a power such as `2**-10`, a standard, or a word, which needs no quotes."""
    match node:
        case ast.Constant(value=str(word)) | ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.Constant(value=value):
            return value
        case ast.Call(func=ast.Name(id=name)) if name.lower() in _FUNCTIONS:
            return _parse(ast.unparse(node))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
            return -number
        case ast.BinOp(op=ast.Pow(), left=left, right=right):
            base, exponent = _value(left), _value(right)
            if isinstance(base, (int, float)) and isinstance(exponent, (int, float)):
                return math.pow(base, exponent)
    raise ValueError(f"{ast.unparse(node)} is not a number or a word")
