"""One call of a golden function: its results, its changes to its arguments, and its gradients.

The reference runs on copies, and the caller gets the stored entry in every mode, so that modes cannot disagree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from npu_testkit._execution.copying import substitute
from npu_testkit._execution.recorded import GoldenError
from npu_testkit._golden.dependencies import Dependencies, is_secret
from npu_testkit._golden.fingerprint import digest, tensor_digest
from npu_testkit._golden.key import Reference
from npu_testkit._golden.store import Store
from npu_testkit._storage import trees
from npu_testkit._storage.files import Archive


class Call:
    def __init__(self, reference: Reference, store: Store, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._reference, self._store = reference, store
        self._args, self._kwargs = args, kwargs
        self._arguments, self._owner, ignored = reference.bind(args, kwargs)
        self._prints = reference.fingerprinter()
        self._prints.ignored += ignored
        for name, value in self._arguments.items():
            self._prints.value(value, f"argument {name}")
        self._passed = len(self._prints.tensors)  # those after them are read from outside the function
        self._key = reference.key(self._arguments, self._owner, self._prints)
        self._dependencies = Dependencies(self._prints, reference)
        self._inputs = self._prints.tensors
        self._grad_enabled = torch.is_grad_enabled()
        self._tracked = [i for i, tensor in enumerate(self._inputs) if tensor.requires_grad and self._grad_enabled]
        shown = (f"{name}={'...' if is_secret(name) else _brief(value)}" for name, value in self._arguments.items())
        self._label = f"{reference.name}({', '.join(shown)})"
        self._values = self._inputs[: self._passed]
        self._entry: Archive | None = None  # of the reference's one run, which backward continues
        self._leaves: list[torch.Tensor] = []

    def result(self) -> Any:
        if self._tracked and self._store.mode != "replay":  # backward may have to run the reference, later
            self._values = [tensor.detach().clone() for tensor in self._values]
        entry = self._store.fetch(self._key, self._dependencies, self._execute, self._label)
        document, tensors = entry.document, list(entry.tensors)
        differentiable = document["differentiable"]
        if differentiable:
            tracked = [self._inputs[index] for index in self._tracked]
            results = [tensors[index] for index in differentiable]
            connected = _Replayed.apply(self, differentiable, results, *tracked)  # type: ignore[no-untyped-call]
            for index, tensor in zip(differentiable, connected, strict=True):
                tensors[index] = tensor
        for target, index, through_autograd in document["changed"]:
            with torch.set_grad_enabled(through_autograd):
                self._inputs[target].copy_(tensors[index])
        for index, source, source_strides, shape, strides, offset in document["views"]:
            base = self._inputs[source]
            if shape is None and base.is_cpu:
                tensors[index] = base
            elif base.is_cpu and list(base.stride()) == source_strides:
                base = base if index in differentiable else base.detach()
                tensors[index] = base.as_strided(shape, strides, base.storage_offset() + offset)
        return trees.decode(document["result"], tensors)

    def gradients(self, outputs: Sequence[int], upstream: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        def run() -> Archive:
            live = self._execute()
            ends = [live.tensors[index] for index in outputs]
            driven = [(end, grad.to(end.device)) for end, grad in zip(ends, upstream, strict=True) if grad is not None]
            roots, grads = [end for end, _ in driven], [grad for _, grad in driven]
            in_this_thread = torch.autograd.set_multithreading_enabled(False)  # only this one is watched
            with in_this_thread, _without_hooks(self._inputs[self._passed :]), self._dependencies.watching():
                found = torch.autograd.grad(roots, self._leaves, grads, retain_graph=True, allow_unused=True)
            tensors: list[torch.Tensor] = []
            return Archive({"result": trees.encode(list(found), tensors, "the gradients")}, tensors)

        key = self._key.for_gradients(digest([None if grad is None else tensor_digest(grad) for grad in upstream]))
        entry = self._store.fetch(key, self._dependencies, run, f"the gradients of {self._label}")
        found = zip(trees.decode(entry.document["result"], entry.tensors), self._tracked, strict=True)
        return [None if grad is None else grad.to(self._inputs[index].device) for grad, index in found]

    def _execute(self) -> Archive:
        if self._entry is None:
            with torch.set_grad_enabled(self._grad_enabled):
                self._entry = self._run_on_copies()
        return self._entry

    def _run_on_copies(self) -> Archive:
        leaves, copies = list(self._inputs), list(self._inputs)
        for index, value in enumerate(self._values):
            original = self._inputs[index]
            if isinstance(original, nn.Parameter):
                leaves[index] = copies[index] = nn.Parameter(value.detach().clone(), original.requires_grad)
            else:
                leaves[index] = value.detach().requires_grad_(original.requires_grad)
                copies[index] = leaves[index].clone()
        memo: dict[int, Any] = {id(old): new for old, new in zip(self._inputs, copies, strict=True)}
        memo.setdefault(id(self._owner), self._owner)
        args, kwargs = substitute((self._args, self._kwargs), memo)
        arguments, *_ = self._reference.bind(args, kwargs)
        structure = self._structure(arguments)
        nodes = [tensor.grad_fn for tensor in copies]
        with self._dependencies.watching():
            result = self._reference.function(*args, **kwargs)
        if altered := [name for name, after in self._structure(arguments).items() if after != structure[name]]:
            raise GoldenError(
                f"{self._reference.name} changes its argument {altered[0]}. Only changes to the values of tensors "
                "can be replayed: return the new value instead"
            )
        self._leaves = [leaves[index] for index in self._tracked]
        return self._describe(result, copies, nodes)

    def _describe(self, result: object, copies: list[torch.Tensor], nodes: Sequence[object]) -> Archive:
        tensors: list[torch.Tensor] = []
        try:
            tree = trees.encode(result, tensors, f"the result of {self._reference.name}")
        except TypeError as error:
            raise _UnstorableError(str(error)) from None
        views = [[index, *view] for index, tensor in enumerate(tensors) if (view := _view_of(tensor, copies))]
        changed = []
        for target, tensor in enumerate(copies):
            through_autograd = tensor.grad_fn is not nodes[target]
            # By value: batch norm updates its statistics without touching their version.
            if through_autograd or tensor_digest(tensor) != self._prints.tensor_digests[target]:
                if target >= self._passed:
                    raise GoldenError(
                        f"{self._reference.name} changes a tensor that is not among its arguments, which cannot be "
                        "replayed. Pass that tensor, or the module that holds it, as an argument"
                    )
                changed.append([target, len(tensors), through_autograd])
                tensors.append(tensor if through_autograd else tensor.detach())
        differentiable = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and self._tracked]
        return Archive({"result": tree, "changed": changed, "views": views, "differentiable": differentiable}, tensors)

    def _structure(self, arguments: dict[str, Any]) -> dict[str, str]:
        prints = self._reference.fingerprinter(structure_only=True)
        return {name: prints.value(value, name) for name, value in arguments.items() if not callable(value)}


class _UnstorableError(GoldenError, TypeError):
    """The reference returned something that cannot be stored."""


class _Replayed(torch.autograd.Function):
    """Ties stored results to the call's inputs. Each upstream gradient that reaches them is an entry of its own."""

    @staticmethod
    def forward(ctx: Any, call: Call, indices: list[int], results: list[torch.Tensor], *_inputs: torch.Tensor) -> Any:
        ctx.call, ctx.indices = call, indices
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise GoldenError("A golden has first derivatives only: backward through it cannot use create_graph=True")
        return None, None, None, *ctx.call.gradients(ctx.indices, upstream)


@contextlib.contextmanager
def _without_hooks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Keep the hooks of the caller's tensors out of a stored gradient: they run when it is replayed."""
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, (tensor._backward_hooks for tensor in tensors)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _view_of(tensor: torch.Tensor, inputs: Sequence[torch.Tensor]) -> list[Any] | None:
    """Describe a result that is an input, or a view of one: the input, its strides, and the view's geometry."""
    for index, base in enumerate(inputs):
        if tensor is base:
            return [index, None, None, None, None]
    for index, base in enumerate(inputs):
        alike = tensor.layout == base.layout == torch.strided and tensor.dtype == base.dtype and tensor.numel()
        if alike and not (tensor.is_conj() or tensor.is_neg()) and _address(tensor) == _address(base):
            offset = tensor.storage_offset() - base.storage_offset()
            return [index, list(base.stride()), list(tensor.shape), list(tensor.stride()), offset]
    return None


def _address(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _brief(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{trees.dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, tuple | list) and len(value) <= 6:
        return f"({', '.join(map(_brief, value))})"
    return repr(value)[:40] if value is None or isinstance(value, int | float | str) else type(value).__name__
