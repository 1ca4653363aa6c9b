"""Autotuning without timing: one configuration runs, and the `repeat` probe chooses each of the others."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure

from npu_testkit._base.errors import UnsupportedError
from npu_testkit._sim.triton import program, switches

_HUAWEI_TUNER_ARGUMENTS = ("hints", "auto_prof_dir", "auto_profile_dir")


def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
    if not configs:
        raise ValueError(f"No autotune configuration of {tuner.base_fn.__name__} is left after pruning")
    switches.record(configurations=len(configs))
    first = switches.current.configuration % len(configs)
    refusals = []
    for config in configs[first:] + configs[:first]:
        tuner.best_config = config
        if config.pre_hook is not None:
            config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
        try:
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except (UnsupportedError, CompileTimeAssertionFailure) as refusal:
            refusals.append(refusal)  # a card's tuner also passes over a configuration that does not compile
    raise refusals[0]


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
