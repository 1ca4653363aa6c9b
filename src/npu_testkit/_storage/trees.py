"""Nested values as JSON plus a list of tensors, and back.

Decoding imports nothing and calls no constructor of the file's choosing: a named tuple or dataclass is filled in
field by field, as the class of that name that is already loaded, or else as a look-alike.
"""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from npu_testkit._base.walker import check_depth

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "size": torch.Size}
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}


def encode(value: object, tensors: list[torch.Tensor], path: str, depth: int = 0) -> Any:
    """Return `value` as JSON data, appending its tensors to `tensors`. `path` names it in errors.

    Raises:
        TypeError: It holds something that only pickle could store.
        ValueError: It is nested too deeply, or holds itself.
    """
    if isinstance(value, torch.Tensor):
        if value.is_quantized or value.is_meta or value.is_nested:
            raise TypeError(f"{path} is a quantized, nested or meta tensor, which cannot be stored")
        if value.layout != torch.strided and str(value.layout) not in _LAYOUTS:
            raise TypeError(f"{path} has the layout {value.layout}, which cannot be stored")
        index = next((index for index, seen in enumerate(tensors) if seen is value), len(tensors))
        tensors[index : index + 1] = [value]
        return {"tensor": index} if value.layout == torch.strided else {"tensor": index, "layout": str(value.layout)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tensors.append(torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C")))
        return {"array" if isinstance(value, np.ndarray) else "scalar": len(tensors) - 1}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return {"float": value.hex()}
    if type(value) is complex:
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    check_depth(depth)
    return _encode_container(value, tensors, path, depth + 1)


def _encode_container(value: Any, tensors: list[torch.Tensor], path: str, depth: int) -> Any:
    kind = type(value)
    if isinstance(value, slice):
        return {"slice": [encode(part, tensors, path, depth) for part in (value.start, value.stop, value.step)]}
    if (names := _field_names(kind)) is not None:
        node = {
            "class": [kind.__module__, kind.__qualname__],
            "base": "tuple" if isinstance(value, tuple) else "object",
            "fields": {name: encode(getattr(value, name), tensors, f"{path}.{name}", depth) for name in names},
        }
        return node | {"keys": list(value)} if isinstance(value, dict) else node
    if isinstance(value, dict):
        return {"dict": [[encode(x, tensors, f"{path}[{pair[0]!r}]", depth) for x in pair] for pair in value.items()]}
    if isinstance(value, tuple | list):
        label = "size" if isinstance(value, torch.Size) else "tuple" if isinstance(value, tuple) else "list"
        return {label: [encode(item, tensors, f"{path}[{index}]", depth) for index, item in enumerate(value)]}
    raise TypeError(
        f"{path} is a {kind.__name__}, which cannot be stored without pickle. What can: tensors, arrays, numbers, "
        "strings, None, and tuples, lists, dicts and dataclasses of them"
    )


def decode(node: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """Undo `encode`."""
    if not isinstance(node, dict):
        return node
    if "class" in node:
        return _decode_record(node, {name: decode(item, tensors) for name, item in node["fields"].items()})
    if "layout" in node:
        return tensors[node["tensor"]].to_sparse(layout=_LAYOUTS[node["layout"]])
    ((label, body),) = node.items()
    match label:
        case "tensor":
            return tensors[body]
        case "array":
            return tensors[body].numpy()
        case "scalar":
            return tensors[body].numpy()[()]
        case "float":
            return float.fromhex(body)
        case "complex":
            return complex(*map(float.fromhex, body))
        case "bytes":
            return bytes.fromhex(body)
        case "dtype":
            return parse_dtype(body)
        case "slice":
            return slice(*(decode(part, tensors) for part in body))
        case "dict":
            return {decode(key, tensors): decode(item, tensors) for key, item in body}
    return _SEQUENCES[label]([decode(item, tensors) for item in body])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def _field_names(kind: Any) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, tuple) and (hasattr(kind, "_fields") or kind.__module__ == "torch.return_types"):
        return list(kind.__match_args__)
    return None


def _decode_record(node: dict[str, Any], fields: dict[str, Any]) -> Any:
    module, name = node["class"]
    is_tuple = node["base"] == "tuple"
    needed = dict if "keys" in node else object
    fitting = (kind for kind in _loaded_classes(module, name) if _field_names(kind) == list(fields))
    kind = next((kind for kind in fitting if issubclass(kind, tuple) == is_tuple and issubclass(kind, needed)), None)
    if is_tuple:
        kind = kind or collections.namedtuple(name.rpartition(".")[2], fields, rename=True)
        return tuple.__new__(kind, fields.values()) if hasattr(kind, "_fields") else kind(fields.values())
    if kind is None:
        bases = (collections.OrderedDict,) if "keys" in node else ()
        kind = dataclasses.make_dataclass(name.rpartition(".")[2], list(fields), bases=bases)
    record = dict.__new__(kind) if issubclass(kind, dict) else object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    holder: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    for key in node.get("keys", ()):  # the outputs of transformers are dataclasses and dicts at once
        holder.__setitem__(record, key, fields[key])
    return record


def _loaded_classes(module: str, name: str) -> Iterator[Any]:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type):
        yield found
    # Local classes, and those of a test file, whose module name depends on how it was run.
    pending: list[type] = [object]
    seen = set()
    while pending:
        kind = pending.pop()
        if id(kind) not in seen:
            seen.add(id(kind))
            if kind.__qualname__ == name:
                yield kind
            pending.extend(type.__subclasses__(kind))
