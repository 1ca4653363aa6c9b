"""Keeping the gradients that flow through tensors and modules."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import torch
from torch import nn

from npu_testkit._base.walker import leaves
from npu_testkit._compare.api import assert_passes
from npu_testkit._compare.result import Comparison
from npu_testkit._verdict.weak_checks import weak_leaf

_NEVER_FIRED = "no backward pass reached it while the hook was registered"


class GradientRecorder(Sequence[torch.Tensor]):
    """A hook for `Tensor.register_hook` that keeps a CPU copy of every gradient it is given.

    It is a sequence of those copies, oldest first, and leaves the gradient itself unchanged.

    Examples:
        >>> recorder = GradientRecorder()
        >>> weight = torch.ones(2, requires_grad=True)
        >>> handle = weight.register_hook(recorder)
        >>> (3 * weight).sum().backward()
        >>> recorder.last
        tensor([3., 3.])
    """

    __module__ = "npu_testkit"

    def __init__(self) -> None:
        self._gradients: list[torch.Tensor] = []

    def __call__(self, gradient: torch.Tensor | None, /) -> None:
        """Keep a copy of `gradient`. Autograd passes None for an output that took no part in the loss."""
        if gradient is None:
            return
        if not isinstance(gradient, torch.Tensor):
            raise TypeError(f"GradientRecorder is a hook for Tensor.register_hook; it got a {type(gradient).__name__}")
        self._gradients.append(gradient.detach().to("cpu", copy=True))

    @property
    def last(self) -> torch.Tensor:
        """The latest gradient.

        Raises:
            IndexError: The hook never fired.
        """
        return self[-1]

    @overload
    def __getitem__(self, index: int) -> torch.Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[torch.Tensor]: ...
    def __getitem__(self, index: int | slice) -> torch.Tensor | list[torch.Tensor]:
        try:
            return self._gradients[index]
        except IndexError:
            fired = f"fired {len(self)} time(s)" if self else f"never fired: {_NEVER_FIRED}"
            raise IndexError(f"There is no gradient at index {index}. The hook {fired}") from None

    def __len__(self) -> int:
        return len(self._gradients)

    def __repr__(self) -> str:
        return f"<GradientRecorder, fired {len(self)} time(s)>"


class CapturedGradients(Mapping[str, torch.Tensor]):
    """What `capture_gradients` yields: the latest gradient under each name whose hook has fired."""

    def __init__(self) -> None:
        self._recorders: dict[str, GradientRecorder] = {}
        self._frozen: set[str] = set()
        self._owners: dict[str, str] = {}  # the target behind each name

    @property
    def missing(self) -> list[str]:
        """The names whose hooks never fired."""
        return [name for name, recorder in self._recorders.items() if not recorder]

    def history(self, name: str) -> list[torch.Tensor]:
        """Return every gradient that arrived under `name`, in the order in which backward produced them.

        Raises:
            KeyError: None arrived. The message says why.
        """
        for spelling in (name, f"{name}[0]"):  # "input" is short for "input[0]"
            if recorder := self._recorders.get(spelling):
                return list(recorder)
            if recorder is not None:
                raise KeyError(f"The hook on {name} never fired: {_NEVER_FIRED}")
            if spelling in self._frozen:
                raise KeyError(f"The hook on {name} never fired: that tensor does not require a gradient")
        raise KeyError(f"Nothing named {name} was watched. The names are: {', '.join(self._recorders) or 'none'}")

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.history(name)[-1]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, recorder in self._recorders.items() if recorder])

    def __len__(self) -> int:
        return len(self._recorders) - len(self.missing)

    def __repr__(self) -> str:
        return f"<gradients of {list(self)}; never fired: {self.missing}>"


def capture_gradients(
    target: nn.Module | torch.Tensor | Mapping[str, nn.Module | torch.Tensor],
) -> contextlib.AbstractContextManager[CapturedGradients]:
    """Keep a CPU copy of each gradient that reaches `target` inside a `with` block.

    The block's value maps names to the latest gradient. Its `history(name)` gives every firing, and its `missing`
    lists the hooks that never fired; looking one of those up raises a KeyError that says so. The hooks only observe,
    and are removed however the block ends.

    | Target | Names |
    |---|---|
    | a tensor, leaf or not | `"tensor"` |
    | a module | its parameters' names; `"input[0]"` (or `"input"`), `"input['mask']"`; `"output"`, `"output[1]"` |
    | a dict | each key; for a module, the key and a dot before the names above |

    Args:
        target: What to watch. A module's inputs and outputs are those of the calls made inside the block.

    Raises:
        TypeError: `target` is none of the above.
        ValueError: A tensor does not require a gradient, or the dict is empty.
        MismatchError: The block ended, and no gradient at all had reached one of the targets.
    """
    if isinstance(target, torch.Tensor):
        targets: dict[str, Any] = {"tensor": target}
    elif isinstance(target, nn.Module):
        targets = {"": target}
    elif isinstance(target, Mapping):
        targets = dict(target)
    else:
        raise TypeError(f"capture_gradients takes a module, a tensor or a dict of them, not {type(target).__name__}")
    if not targets:
        raise ValueError("capture_gradients got an empty dict: there is nothing to watch")
    for name, item in targets.items():
        if not isinstance(name, str):
            raise TypeError(f"capture_gradients needs names that are strings; got {name!r}")
        if not isinstance(item, torch.Tensor | nn.Module):
            raise TypeError(f"capture_gradients: {name!r} is a {type(item).__name__}, not a module or a tensor")
        if isinstance(item, torch.Tensor) and not item.requires_grad:
            raise ValueError(f"capture_gradients: {name!r} does not require a gradient; call requires_grad_() first")
    return _capture(targets)


@contextlib.contextmanager
def _capture(targets: dict[str, nn.Module | torch.Tensor]) -> Iterator[CapturedGradients]:
    gradients = CapturedGradients()
    with contextlib.ExitStack() as cleanup:
        for name, item in targets.items():
            watcher = _Watcher(name, gradients, cleanup)
            if isinstance(item, nn.Module):
                watcher.watch_module(item)
            else:
                watcher.watch(name, item)
        yield gradients
    reached = {gradients._owners[name] for name in gradients}
    if silent := [repr(name) if name else "the module" for name in targets if name not in reached]:
        text = f"the hooks on {', '.join(silent)} never fired: no backward pass reached them"
        assert_passes(Comparison((weak_leaf("", "left_out", text),), "capture_gradients"))


class _Watcher:
    """Places the hooks of one target. Tensor hooks only: torch's module hooks refuse in-place modules and dicts."""

    def __init__(self, name: str, gradients: CapturedGradients, cleanup: contextlib.ExitStack) -> None:
        self._name = name
        self._gradients = gradients
        self._cleanup = cleanup
        self._hooked: weakref.WeakValueDictionary[tuple[str, int, int], torch.Tensor] = weakref.WeakValueDictionary()

    def watch_module(self, module: nn.Module) -> None:
        prefix = f"{self._name}." if self._name else ""
        taken = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        output_name = f"{prefix}output()" if "output" in taken else f"{prefix}output"

        def watch_parameters() -> None:
            for name, parameter in module.named_parameters(remove_duplicate=False):
                if not nn.parameter.is_lazy(parameter):
                    self.watch(prefix + name, parameter)

        # A copy of the module that is made inside the block carries these hooks too; they ignore it.
        def before(called: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if called is module:
                watch_parameters()  # again: lazy modules and `.to()` replace them
                for path, tensor in (*_tensors(args), *_tensors(kwargs)):
                    self.watch(f"{prefix}input{path}", tensor)

        def after(called: nn.Module, _args: object, output: object) -> None:
            if called is module:
                for path, tensor in _tensors(output):
                    self.watch(output_name + path, tensor)

        watch_parameters()
        self._cleanup.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        self._cleanup.enter_context(module.register_forward_hook(after))

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        if self._gradients._owners.setdefault(name, self._name) != self._name:
            raise ValueError(f"capture_gradients: two targets give the name {name!r}; rename one")
        if not tensor.requires_grad:
            self._gradients._frozen.add(name)
            return
        # A leaf's hook lasts through updates in place; any other tensor's belongs to one value.
        key = (name, id(tensor), 0 if tensor.is_leaf else tensor._version)
        if key in self._hooked:
            return
        self._hooked[key] = tensor
        recorder = self._gradients._recorders.setdefault(name, GradientRecorder())
        base = tensor._base
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype:
            self._cleanup.enter_context(tensor.register_hook(recorder))
        else:
            self._watch_view(tensor, base, recorder)

    def _watch_view(self, view: torch.Tensor, base: torch.Tensor, recorder: GradientRecorder) -> None:
        """Follow a view, such as a Linear's 3-D output, whose hooks autograd drops if it is changed in place."""
        alias, version = view.detach(), view._version
        base_shape, base_strides = base.shape, base.stride()
        geometry = (view.shape, view.stride(), view.storage_offset() - base.storage_offset())

        def on_view(gradient: torch.Tensor | None) -> None:
            if alias._version == version:
                recorder(gradient)

        def on_base(gradient: torch.Tensor | None) -> None:
            if alias._version != version and gradient is not None:
                laid_out = torch.empty_strided(base_shape, base_strides, dtype=gradient.dtype, device="cpu")
                recorder(laid_out.copy_(gradient.detach()).as_strided(*geometry))

        self._cleanup.enter_context(view.register_hook(on_view))
        self._cleanup.enter_context(base.register_hook(on_base))


def _tensors(value: object) -> list[tuple[str, torch.Tensor]]:
    return [(path, leaf) for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
