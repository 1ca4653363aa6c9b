"""Giving every run the random numbers that the reference drew. No two devices share a random stream."""

from __future__ import annotations

import inspect
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from npu_testkit._checks.layers.trace import Source, Store, load
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host, overwrite
from npu_testkit._verdict.distributions import are_alike

_DROPOUTS = {
    *(getattr(functional, f"dropout{suffix}") for suffix in ("", "1d", "2d", "3d")),
    *(torch.dropout, torch.dropout_, torch.feature_dropout, torch.feature_dropout_),
}
_ALPHA_DROPOUTS = {functional.alpha_dropout, functional.feature_alpha_dropout, torch.alpha_dropout}
_SAMPLERS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.normal, torch.bernoulli, torch.multinomial, torch.poisson, torch.Tensor.bernoulli),
    *(torch.Tensor.multinomial, torch.Tensor.bernoulli_, torch.Tensor.uniform_, torch.Tensor.normal_),
    *(torch.Tensor.random_, torch.Tensor.exponential_, torch.Tensor.geometric_, torch.Tensor.log_normal_),
}
# These draw deep inside one kernel, out of reach. The argument that is named turns the drawing off.
_FUSED: dict[Any, tuple[int, str]] = {
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
    functional.rrelu: (3, "training"),
}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_RANDOM = {*_DROPOUTS, *_ALPHA_DROPOUTS, *_SAMPLERS, *_FUSED, *_RECURRENT, functional.gumbel_softmax}


class SharedDraws(TorchFunctionMode):
    """Records each draw in `draws`, through `store`. Without that, replays it from there.

    Attributes:
        turned_off: The functions whose drawing could only be turned off.
    """

    def __init__(
        self, draws: dict[tuple[int, str, int], Source], place: Callable[[], int], store: Store | None = None
    ) -> None:
        super().__init__()
        self.turned_off: set[str] = set()
        self._draws, self._place, self._store = draws, place, store
        self._counts: Counter[tuple[int, str]] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _RANDOM:
            return func(*args, **kwargs)
        if func in _SAMPLERS:
            return self._sample(func, args, kwargs)
        if func in _DROPOUTS or func in _ALPHA_DROPOUTS:
            return self._drop(func, args, kwargs)
        if func is functional.gumbel_softmax:
            return self._gumbel(**_named(func, args, kwargs))
        return self._turn_off(func, list(args), dict(kwargs))

    def _shared(self, kind: str, draw: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        place = self._place()
        key = (place, kind, self._counts[place, kind])
        self._counts[place, kind] += 1
        if self._store is None:
            return load(self._draws[key]) if key in self._draws else None
        drawn = draw()
        self._draws[key] = self._store(drawn)
        return drawn

    def _sample(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        state = None if self._store else backend().rng_state()
        result: torch.Tensor = func(*args, **kwargs)
        own = torch.tensor(zlib.crc32(_distribution(func).encode()), device="cpu")
        drawn = self._shared("sample", lambda: on_host(result, copy=True))
        kind = self._shared("distribution", lambda: own)
        # In the place of a draw from another distribution, the reference's would hide the difference.
        is_same = drawn is not None and drawn.shape == result.shape and (kind is None or torch.equal(kind, own))
        if state is not None and drawn is not None and is_same and are_alike(on_host(result), drawn):
            overwrite(result, drawn)
            backend().set_rng_state(state)  # so that a stream that has moved means a draw that was not shared
        return result

    def _drop(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = _named(func, args, kwargs)
        values = options.pop("input")
        in_place = options.pop("inplace", False) or func.__name__.endswith("_")
        if not (options["p"] and options.get("training", options.get("train"))):
            return func(*args, **kwargs)

        def draw() -> torch.Tensor:
            """Find the map `scale * x + shift` that this draw stands for."""
            state, ones = torch.get_rng_state(), torch.ones(values.shape, dtype=torch.float32, device="cpu")
            at_one: torch.Tensor = func(ones, **options)
            if func in _DROPOUTS:
                return at_one.unsqueeze(0).to(values.dtype)
            torch.set_rng_state(state)
            shift = func(torch.zeros_like(ones), **options)
            return torch.stack([at_one - shift, shift]).to(values.dtype)

        drawn = self._shared(f"{_dropout_kind(func)} {options['p']:.6g}", draw)
        if drawn is None or drawn.shape[1:] != values.shape:
            return func(*args, **kwargs)
        scale, *shift = drawn
        kept = (scale != 0).to(values.device)  # autograd saves this, as it does a dropout kernel's mask
        factor = scale.real.max().item() if scale.numel() else 1
        result = (values.mul_(kept) if in_place else values * kept).mul_(factor)
        return result.add_(shift[0].to(values.dtype).to(values.device)) if shift else result

    def _gumbel(self, logits: torch.Tensor, tau: float, hard: bool, dim: int, **_: object) -> torch.Tensor:
        noise = -self._sample(torch.Tensor.exponential_, (torch.empty_like(logits),), {}).log()
        soft = ((logits + noise) / tau).softmax(dim)
        if not hard:
            return soft
        return torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0) - soft.detach() + soft

    def _turn_off(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # A packed sequence adds an argument to a recurrent function, whose only float is its dropout.
        floats = (index for index, value in enumerate(args) if isinstance(value, float))
        position, name = _FUSED.get(func) or (next(floats, len(args)), "dropout")
        setting = args[position] if position < len(args) else kwargs.get(name)
        is_training = args[position + 1] if func in _RECURRENT and setting else kwargs.get("training", True)
        if setting and is_training:
            self.turned_off.add(func.__name__)
            if position < len(args):
                args[position] = type(setting)(0)
            else:
                kwargs[name] = type(setting)(0)
        return func(*args, **kwargs)


def _distribution(func: Any) -> str:
    name: str = func.__name__.removesuffix("_like").rstrip("_")
    return {"rand": "uniform", "randn": "normal", "randint": "random"}.get(name, name)


def _dropout_kind(func: Any) -> str:
    """A mask stands only for a dropout of the same kind and rate; in place of another it would hide the difference."""
    by_channel = "feature" in func.__name__ or func.__name__[-2].isdigit()
    return "channel " * by_channel + "alpha " * (func in _ALPHA_DROPOUTS) + "dropout"


def _named(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not inspect.isfunction(func):
        return dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
