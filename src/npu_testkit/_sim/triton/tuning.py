"""Autotuning as a card does it, on the caller's own tensors, but with no clock: the first configuration wins."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
from collections.abc import Callable
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure

from npu_testkit._base.errors import UnsupportedError
from npu_testkit._sim.triton import program, switches

_HUAWEI_TUNER_ARGUMENTS = ("hints", "auto_prof_dir", "auto_profile_dir")
_DOES_NOT_COMPILE = UnsupportedError, CompileTimeAssertionFailure  # a card's tuner passes over these too
_TRIAL_MS = 1.0


def bench(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
    """Run one configuration between the tuner's hooks. A card would run it many times over."""
    if conflicts := kwargs.keys() & config.kwargs.keys():
        raise ValueError(f"Conflicting meta-parameters: {', '.join(conflicts)} are set by the call and by the tuner")
    named, failure = {**tuner.nargs, **kwargs, **config.all_kwargs()}, None
    for hook in filter(None, (config.pre_hook, tuner.pre_hook)):
        hook(named)
    try:
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())
    except _DOES_NOT_COMPILE as refusal:
        failure = refusal
    tuner.post_hook(named, exception=failure)
    return [math.inf if failure else _TRIAL_MS] * 3


def _distinct(tuner: Any, configs: list[Any]) -> list[Any]:
    """Launch options change nothing here, so return one configuration for each set of arguments."""
    firsts: dict[str, Any] = {}
    for config in configs:
        given = {name: value for name, value in config.all_kwargs().items() if name in tuner.arg_names}
        firsts.setdefault(repr((sorted(given.items()), config.pre_hook)), config)
    return list(firsts.values())


def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
    if not configs:
        raise ValueError(f"No autotune configuration of {tuner.base_fn.__name__} is left after pruning")
    given = {name: value for name, value in (tuner.nargs | kwargs).items() if name in tuner.arg_names}
    dtypes = (str(value.dtype) for value in given.values() if hasattr(value, "dtype"))
    key = *(given[name] for name in tuner.keys if name in given), *dtypes
    choice, distinct = switches.current.configuration, _distinct(tuner, configs)
    for seen in switches.current.watchers if len(configs) > 1 else ():
        seen.configurations = max(seen.configurations, len(distinct))
    is_first_call = choice is None and (switches.current.dry or key not in tuner.cache)
    if len(configs) > 1 and (choice == "tune" or is_first_call):
        for config in distinct:
            tuner._bench(*args, config=config, **kwargs)
        tuner.pre_hook({**tuner.nargs, **kwargs, **configs[0].all_kwargs()}, reset_only=True)
    chosen = distinct[choice % len(distinct)] if isinstance(choice, int) else configs[0]
    refusals = []
    for config in (chosen if choice is not None else tuner.cache.get(key, chosen), *configs):
        tuner.best_config = config
        if config.pre_hook is not None:
            config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
        try:
            launched = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except _DOES_NOT_COMPILE as refusal:
            refusals.append(refusal)
        else:
            if is_first_call and len(configs) > 1 and not switches.current.dry:
                tuner.cache[key] = config
            return launched
    raise refusals[0]


def with_own_cache_key(cache_key: property) -> property:
    """Tuners store timings under a kernel's key. With another key, a card never finds the made-up ones."""
    return property(lambda kernel: hashlib.sha256(f"simulated {cache_key.__get__(kernel)}".encode()).hexdigest())


def with_huawei_arguments(autotune: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(autotune)
    def tolerant(configs: Any, *args: Any, **kwargs: Any) -> Any:
        decorate = autotune(configs, *args, **{k: v for k, v in kwargs.items() if k not in _HUAWEI_TUNER_ARGUMENTS})

        def decorator(kernel: Any) -> Any:
            tuner = decorate(kernel)
            if not configs and kwargs.get("hints"):
                tuner.run = _refuse_automatic_tiling
            return tuner

        return decorator

    return tolerant


def _refuse_automatic_tiling(*args: object, **kwargs: object) -> None:
    raise program.not_modelled("automatic tiling (`triton.autotune` with `hints` and no configurations)")


def with_launch_options(init: Callable[..., None]) -> Callable[..., None]:
    """Let `triton.Config` take launch options such as `multibuffer` as keywords, as Huawei's does."""
    known = inspect.signature(init).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return init

    @functools.wraps(init)
    def tolerant(config: Any, *args: Any, **kwargs: Any) -> None:
        init(config, *args, **{name: kwargs.pop(name) for name in list(kwargs) if name in known})
        config.kwargs = {**config.kwargs, **kwargs}

    return tolerant
