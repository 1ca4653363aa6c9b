"""What programs need of `torchair`, Ascend's graph compiler, to be imported and to run their graphs eagerly."""

from __future__ import annotations

import enum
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
    return compiling.run_eagerly


def register_fx_node_ge_converter(aten_op: object) -> Callable[[_Converter], _Converter]:
    """Accept a converter. It is never called: the operator itself runs."""
    return lambda converter: converter


CONFIG = {"CompilerConfig": CompilerConfig}
PACKAGE = {**CONFIG, "get_npu_backend": get_npu_backend, "register_fx_node_ge_converter": register_fx_node_ge_converter}
GE = {  # for the signatures of converters
    "DataType": enum.Enum("DataType", [f"DT_{name}" for name in _DTYPES.split()]),
    "Tensor": type("Tensor", (), {}),
    "TensorSpec": type("TensorSpec", (), {}),
}
