"""One named, separately seeded test per combination of values."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from npu_testkit._testing.case_ids import Case, Choice, combine, parse_axis
from npu_testkit._testing.seeding import seed_everything, seed_for
from npu_testkit._testing.wrapping import Test, remove, rename, wrap

_AXES = "_npu_testkit_cases"
_EXPANDER = "_npu_testkit_case_expander"


@overload
def cases(test: Test, /) -> Test: ...
@overload
def cases(**values: Iterable[object]) -> Callable[[Test], Test]: ...
def cases(test: Test | None = None, /, **values: Iterable[object]) -> Test | Callable[[Test], Test]:
    """Run a test once for each combination of values, each with its own name and its own seed.

    A method becomes methods such as `test_add_float16_ND`, in any class and under any runner. A plain function
    becomes pytest cases such as `test_add[float16-ND]`. Python, numpy and torch are seeded from that name and `SEED`
    alone, so a case draws the same inputs whichever others run. Used bare, it only gives the test its own seed.

    Args:
        test: The test, when the decorator is used bare.
        **values: For each of the test's parameters, a list of values, or a dict from labels to values.

    Raises:
        TypeError: The test has no such parameter, or the values are not a list.
        ValueError: A list is empty, or two tests would get the same name.
    """
    axes = {name: parse_axis(name, choices) for name, choices in values.items()}

    def decorate(test: Test) -> Test:
        if isinstance(test, staticmethod | classmethod):
            return type(test)(decorate(test.__func__))
        if not inspect.isfunction(test):
            raise TypeError(f"@cases takes keywords, as in dtype=[...], and decorates a function, not {test!r}")
        earlier = getattr(test, _AXES, {})
        if repeated := axes.keys() & earlier.keys():
            raise ValueError(f"@cases gives {test.__name__} values for {', '.join(sorted(repeated))} twice")
        tagged = wrap(test, lambda: None)  # a copy: the function may serve other tests as well
        vars(tagged).update({_AXES: {**axes, **earlier}, "__signature__": _requiring(test, axes)})
        namespace = _enclosing_class_body()
        if namespace is None:
            _parametrize(tagged)
        else:
            namespace[_EXPANDER] = _Expander()
        return tagged

    return decorate if test is None else decorate(test)


def _requiring(test: Test, names: Iterable[str]) -> inspect.Signature:
    """Return the test's signature with these parameters required, since pytest fills no others."""
    signature = inspect.signature(test)
    parameters = dict(signature.parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise TypeError(f"@cases gives values for {name!r}, but {test.__name__}{signature} has no such parameter")
        if name not in parameters or parameters[name].default is not inspect.Parameter.empty:
            parameters[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
    return signature.replace(parameters=sorted(parameters.values(), key=lambda parameter: parameter.kind))


def _enclosing_class_body() -> dict[str, Any] | None:
    """Return the namespace of the class that is being defined, looking through any decorators that call this one."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame = frame.f_back
    return frame.f_locals if frame is not None and "__qualname__" in frame.f_locals else None


class _Expander:
    """Expands a class's tagged methods once the class exists, so that decorators above `@cases` have had their turn."""

    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        for method_name, member in list(vars(owner).items()):
            test = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if not (inspect.isfunction(test) and hasattr(test, _AXES)):
                continue
            remove(owner, method_name)
            for case in combine(getattr(test, _AXES)):
                case_name = "_".join([method_name, *case.labels])
                if vars(owner).get(case_name) is not None:
                    raise ValueError(f"@cases would define {owner.__name__}.{case_name} twice; rename one test")
                method = _bind(test, owner, case_name, case)
                setattr(owner, case_name, method if member is test else type(member)(method))


def _bind(test: Test, owner: type, name: str, case: Case) -> Test:
    def prepare() -> Mapping[str, object]:
        seed_everything(seed_for(f"{owner.__name__}.{name}"))
        return case.values

    method = rename(wrap(test, prepare), name, case.values)
    del vars(method)[_AXES]
    if case.marks:
        vars(method)["pytestmark"] = [*getattr(test, "pytestmark", ()), *(mark.mark for mark in case.marks)]
    return method


def _parametrize(test: Test) -> None:
    pytest = sys.modules.get("pytest")
    if pytest is None:  # then nothing will collect a plain function
        return
    axes: Mapping[str, list[Choice]] = getattr(test, _AXES)
    # Stacked decorators share one mark. The fixture is the plugin's: without it the cases would run unseeded.
    replaced = set(map(id, getattr(test, "_npu_testkit_marks", ())))
    marks = [mark for mark in getattr(test, "pytestmark", ()) if id(mark) not in replaced]
    ours = [pytest.mark.usefixtures("_npu_testkit_plugin").mark]
    if axes:
        rows = [pytest.param(*row.values.values(), id="-".join(row.labels), marks=row.marks) for row in combine(axes)]
        ours.append(pytest.mark.parametrize(list(axes), rows).mark)
    vars(test).update(pytestmark=[*marks, *ours], _npu_testkit_marks=ours)
