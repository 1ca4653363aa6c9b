"""What programs need of `torchair`, Ascend's graph compiler, to be imported and to run their graphs eagerly."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from npu_testkit._sim.package import compiling

_Converter = TypeVar("_Converter")
_DTYPES = "BF16 BOOL DOUBLE FLOAT FLOAT16 INT4 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 UNDEFINED"


class CompilerConfig(SimpleNamespace):
    """Takes any of torchair's settings, such as `config.debug.graph_dump.type = "py"`. None has an effect."""

    def __getattr__(self, name: str) -> CompilerConfig:
        if name.startswith("_"):
            raise AttributeError(name)
        section: CompilerConfig = vars(self).setdefault(name, CompilerConfig())
        return section


def get_npu_backend(*, compiler_config: object = None, custom_decompositions: object = None) -> Callable[..., Any]:
    def backend(graph: Any, example_inputs: Any, **options: object) -> Any:
        from torch._dynamo.backends.common import aot_autograd

        if not _patterns.cache_info().currsize:
            return compiling.run_eagerly(graph, example_inputs)
        return aot_autograd(fw_compiler=_with_replacements, keep_inference_input_mutations=True)(graph, example_inputs)

    return backend


@functools.cache
def _patterns() -> Any:
    from torch._inductor.pattern_matcher import PatternMatcherPass

    return PatternMatcherPass(pass_name="torchair")


def register_replacement(
    search_fn: Any, replace_fn: Any, example_inputs: Any, trace_fn: Any = None, **options: Any
) -> None:
    """Have each graph of torchair's backend call `replace_fn` where it has the operators of `search_fn`."""
    from torch._inductor import pattern_matcher

    trace = trace_fn or pattern_matcher.fwd_only
    pattern_matcher.register_replacement(search_fn, replace_fn, example_inputs, trace, _patterns(), **options)


def _with_replacements(graph: Any, example_inputs: Any) -> Any:
    from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]

    _patterns().apply(graph)
    graph.recompile()
    return make_boxed_func(compiling.run_eagerly(graph, example_inputs))


def register_fx_node_ge_converter(aten_op: object) -> Callable[[_Converter], _Converter]:
    """Accept a converter. It is never called: the operator itself runs."""
    return lambda converter: converter


CONFIG = {"CompilerConfig": CompilerConfig}
PACKAGE = {
    **CONFIG,
    "get_npu_backend": get_npu_backend,
    "register_fx_node_ge_converter": register_fx_node_ge_converter,
    "register_replacement": register_replacement,
}
GE = {  # for the signatures of converters
    "DataType": enum.Enum("DataType", [f"DT_{name}" for name in _DTYPES.split()]),
    "Tensor": type("Tensor", (), {}),
    "TensorSpec": type("TensorSpec", (), {}),
}
