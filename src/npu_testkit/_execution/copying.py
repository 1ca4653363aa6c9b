"""Giving each side of a check its own copy of the arguments and modules."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections import OrderedDict, UserList, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from npu_testkit._base import walker
from npu_testkit._base.walker import check_depth
from npu_testkit._device.formats import format_of
from npu_testkit._device.selection import backend
from npu_testkit._layout.ids import PLAIN

T = TypeVar("T")

CPU = torch.device("cpu")
_OWN_LEVELS = 2  # a call's parts, and its arguments
_KEPT_OFFSET = 512  # enough of a view's storage offset to keep its alignment, without copying all that precedes it


def dress_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Make a leaf of `data` that plays the original's part in autograd."""
    if isinstance(original, torch.nn.Parameter):
        data = torch.nn.Parameter(data, original.requires_grad)
        vars(data).update(vars(original))
    else:
        data.requires_grad_(original.requires_grad)
    if original.is_leaf and original.grad is not None and original.shape == data.shape:
        data.grad = original.grad.detach().to(data.device, data.dtype, copy=True)
    return data


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether sizes, strides and offset say where each value lies in the storage."""
    return is_dense(tensor) and not tensor.is_conj() and not tensor.is_neg() and format_of(tensor) in PLAIN


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def storage_key(tensor: torch.Tensor) -> object:
    """Return what tensors have in common just when they share a storage."""
    if not is_dense(tensor) or tensor.numel() == 0 or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()


def copy_tensors(
    originals: Iterable[torch.Tensor], device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype]
) -> list[torch.Tensor]:
    """Return detached copies, laid out like the originals. Those that shared a storage still do."""
    sources = [tensor.detach() for tensor in originals]
    if any(tensor.is_meta for tensor in sources):
        raise ValueError("a tensor on the meta device has no values to run with")
    groups: dict[object, list[int]] = defaultdict(list)
    for index, tensor in enumerate(sources):
        groups[(storage_key(tensor), tensor.dtype) if is_plain(tensor) else index].append(index)
    copies: dict[int, torch.Tensor] = {}
    for indices in groups.values():
        views = [sources[index] for index in indices]
        first, dtype = views[0], dtypes.get(views[0].dtype, views[0].dtype)
        if isinstance(storage_key(first), int) or not is_plain(first):
            copies[indices[0]] = _copy_values(first, device, dtype)
        elif len(views) == 1 and first.is_contiguous() and not first.storage_offset():
            copies[indices[0]] = _transfer(first, device, dtype)
        else:
            copies.update(zip(indices, _copy_views(views, device, dtype), strict=True))
    return [copies[index] for index in range(len(sources))]


def _transfer(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if dtype == tensor.dtype:
        return tensor.to(device, copy=True)
    return tensor.cpu().to(dtype).to(device)  # Ascend cannot cast to float64


def _copy_values(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    copied = _transfer(tensor, device, dtype)
    if device.type == "npu" and is_dense(tensor) and (stored := format_of(tensor)) not in PLAIN:
        return backend().cast_format(copied, stored)
    return copied


def _copy_views(views: list[torch.Tensor], device: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
    offsets = [int(view.storage_offset()) for view in views]
    spans = [1 + sum((size - 1) * step for size, step in zip(v.shape, v.stride(), strict=True)) for v in views]
    start = max(0, min(offsets) // _KEPT_OFFSET - 1) * _KEPT_OFFSET
    end = max(offset + span for offset, span in zip(offsets, spans, strict=True))
    flat = _transfer(views[0].as_strided((end - start,), (1,), start), device, dtype)
    return [
        flat.as_strided(view.shape, view.stride(), offset - start).detach()
        for view, offset in zip(views, offsets, strict=True)
    ]


def substitute(value: T, replacements: Mapping[int, object], *, own: Iterable[object] = ()) -> T:
    """Return a copy of a value in which the objects with these ids are replaced.

    Modules, arrays, generators, and whatever holds a tensor are copied; everything else is shared. `copy.deepcopy`
    would not do: it fails on locks and non-leaf tensors, and cuts a function off from the list that it reports to.
    The containers among `own` are copied even if they hold no tensor yet.
    """
    substitution = _Substitution(replacements)
    for part in own:
        substitution.copy(part, owned=True)
    result: T = substitution.copy(value, owned=False)
    return result


def _holds_state(value: object) -> bool:
    if isinstance(value, (torch.nn.Module, np.ndarray, torch.Generator)):
        return True
    if isinstance(value, types.MethodType):
        return _holds_state(value.__self__)
    return bool(walker.tensors(value))


def _is_cache(value: object) -> bool:
    """Tell whether it is a key-value cache of transformers, which fills as the model runs."""
    return any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__)


class _Substitution:
    def __init__(self, replacements: Mapping[int, object]) -> None:
        self._memo: dict[int, Any] = dict(replacements)
        self._depth = 0

    def copy(self, value: Any, *, owned: bool) -> Any:
        """`owned` containers belong to a copied object, so they are copied even if they hold no tensor yet."""
        if id(value) not in self._memo:
            if isinstance(value, (int, float, str, type(None), torch.Tensor)):
                return value
            self._memo[id(value)] = value  # ends the descent into a container that holds itself
            check_depth(self._depth - _OWN_LEVELS)
            self._depth += 1
            self._memo[id(value)] = self._build(value, owned)
            self._depth -= 1
        return self._memo[id(value)]

    def _build(self, value: Any, owned: bool) -> Any:
        if isinstance(value, (*walker.SEQUENCES, dict, set)):
            return self._container(value, owned)
        if not _holds_state(value):
            return copy.deepcopy(value) if owned and _is_cache(value) else value
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__, owned=False))
        if isinstance(value, functools.partial):
            function, args, keywords = (self.copy(x, owned=False) for x in (value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if isinstance(value, types.MappingProxyType):
            return types.MappingProxyType({key: self.copy(item, owned=owned) for key, item in value.items()})
        if isinstance(value, walker.SCRIPTED):
            return self._script_module(value)
        # Not copy.copy: a parametrized module refuses it.
        clone = object.__new__(type(value)) if isinstance(value, torch.nn.Module) else copy.copy(value)
        return self._fill(value, clone)

    def _fill(self, value: object, clone: Any) -> Any:
        self._memo[id(value)] = clone
        for name, item in walker.attributes(value).items():
            if name in getattr(value, "__dict__", ()):
                vars(clone)[name] = self.copy(item, owned=True)
            else:
                object.__setattr__(clone, name, self.copy(item, owned=True))
        return clone

    def _script_module(self, module: torch.nn.Module) -> torch.nn.Module:
        clone = copy.deepcopy(module)
        for name, tensor in walker.registered(module, "").items():
            *owners, attribute = name.split(".")
            setattr(functools.reduce(getattr, owners, clone), attribute, self.copy(tensor, owned=True))
        return clone

    def _container(self, value: Any, owned: bool) -> Any:
        if type(value) in (dict, OrderedDict) and not value:  # each module has a dozen such hook tables
            return type(value)() if owned else value
        if isinstance(value, set):
            return copy.copy(value) if owned else value
        before = dict(value.items() if isinstance(value, dict) else enumerate(value))
        after = {key: self.copy(item, owned=owned) for key, item in before.items()}
        if all(after[key] is item for key, item in before.items()):
            if owned and not isinstance(value, tuple):
                with contextlib.suppress(Exception):  # a frozen container refuses, and needs no copy
                    return self._refilled(value, after)
            return value
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(list(after.values()))
        return self._refilled(value, after)

    def _refilled(self, value: Any, after: dict[Any, Any]) -> Any:
        clone = copy.copy(value)
        for key, item in after.items():
            clone[key] = item
        if any(isinstance(key, torch.Tensor) for key in after):  # an optimizer's state follows its parameters
            clone.clear()
            clone.update({self._memo.get(id(key), key): item for key, item in after.items()})
        return clone if isinstance(value, UserList) else self._fill(value, clone)
