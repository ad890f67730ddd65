"""Enable and disable a cache, and report what it did."""

import difflib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from cache_dit import checks, optimize, parallel
from cache_dit.caching import session
from cache_dit.caching.blocks.calibrators import CalibratorConfig
from cache_dit.caching.blocks.config import BasicCacheConfig
from cache_dit.caching.layers import LayerCacheConfig
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.runtime import overrides
from cache_dit.caching.runtime.run import Policy
from cache_dit.caching.runtime.stats import Summary
from cache_dit.caching.settings import MODEL_SETTINGS, CacheSettings, without_model_settings
from cache_dit.caching.steps.dial import Source
from cache_dit.caching.summary import latest_stats
from cache_dit.legacy import adapter, arguments, translate
from cache_dit.legacy.adapter import BlockAdapter, FakeDiffusionPipeline
from cache_dit.legacy.translate import Modifiers
from cache_dit.logger import Notes, show
from cache_dit.models import pipelines
from cache_dit.models.protocols import Scheduler, Target

Config = BasicCacheConfig | LayerCacheConfig | Plan | Sequence[Plan] | Source

_ADAPTERS = (BlockAdapter, FakeDiffusionPipeline)
_notes = Notes()


def enable_cache(
    pipe_or_adapter: Target | BlockAdapter | None = None,
    cache_config: Config | None = None,
    calibrator_config: CalibratorConfig | None = None,
    params_modifiers: Modifiers = None,
    parallelism_config: parallel.ParallelismConfig | None = None,
    attention_backend: str | None = None,
    quantize_config: object = None,
    *,
    speedup: float | None = None,
    num_inference_steps: int | None = None,
    enable_separate_cfg: bool | None = None,
    offload: bool = False,
    scheduler: Scheduler | None = None,
    min_computed_steps: int | None = None,
    compile: bool | Mapping[str, object] | None = None,
    **kwargs: object,
) -> Any:
    """Make a pipeline, or a bare transformer, do less work for nearly the same result. Returns its first argument.

    With nothing set, about half of the steps are skipped. `speedup` sets how many times less work is done, but at
    least `min_computed_steps` are computed. A `cache_config` brings a plan, or chooses another policy. A bare
    transformer needs the `scheduler` that its loop steps, or else `num_inference_steps`. `offload` keeps a block or
    layer cache in host memory.

    `compile`, `quantize_config` and `attention_backend` make each computed step faster. Like `parallelism_config`,
    they enable no cache when given alone, and stay on when a later call does not name them.
    The other arguments are those of cache-dit 1.5.3. Enabling again replaces the cache's settings.
    """
    target = kwargs.pop("pipe", None) if pipe_or_adapter is None else pipe_or_adapter
    if target is None:
        raise ValueError("enable_cache needs a pipeline or a transformer; got None")
    settings = CacheSettings(
        cache_config, speedup, min_computed_steps, num_inference_steps, offload, enable_separate_cfg, scheduler
    )
    faster = {"compile": compile, "quantize_config": quantize_config, "attention_backend": attention_backend}
    by_default = all(value is None for value in (parallelism_config, *faster.values()))

    # Everything that can be refused comes first, so that a failure leaves the target as it was.
    sessions, finish = _sessions(target, settings, by_default, calibrator_config, params_modifiers, **kwargs)
    for owner, cache in sessions if scheduler is not None else ():
        session.give_scheduler(owner, cache, scheduler)
    changes = [optimize.prepare(owner, **faster) for owner in _owners(target)]
    if parallelism_config is not None:
        named = optimize.named_backend(attention_backend)
        changes += [parallel.prepare(owner, parallelism_config, attention_backend=named) for owner in _owners(target)]

    for change in changes:
        change()
    for owner, cache in sessions:
        session.install(owner, cache)
    return finish()


def cache_policy(pipe: Target, **keywords: Any) -> Policy | None:
    """The policy that `enable_cache(pipe, **keywords)` would install, if any. Nothing is changed."""
    own = {field.name: keywords.pop(field.name) for field in fields(CacheSettings) if field.name in keywords}
    others = [keywords.pop(name, None) for name in MODEL_SETTINGS]
    sessions, _ = _sessions(pipe, CacheSettings(**own), all(value is None for value in others), **keywords)
    return next((cache.policy for _, cache in sessions if cache), None)


def _sessions(
    target: object,
    settings: CacheSettings,
    by_default: bool,
    /,
    calibrator_config: CalibratorConfig | None = None,
    params_modifiers: Modifiers = None,
    **keywords: object,
) -> tuple[session.Prepared, Callable[[], object]]:
    """The checked sessions, and a function that gives `enable_cache`'s result once they are installed.

    `by_default` says whether settings that do not mention a cache enable one all the same.
    """
    config = settings.cache_config
    given = any(value is not None for value in (calibrator_config, params_modifiers, settings.enable_separate_cfg))
    if given or keywords or isinstance(target, _ADAPTERS) or isinstance(config, BasicCacheConfig):
        configs = translate.with_keywords(config, calibrator_config, keywords, _keywords(enable_cache), stacklevel=4)
        return arguments.sessions(target, settings, *configs, params_modifiers, by_default)
    return settings.sessions(_owners(target), by_default), lambda: target


def _owners(target: Any) -> list[Target]:
    """The pipeline or the bare models that hold the cache."""
    return adapter.targets(target) if isinstance(target, _ADAPTERS) else [target]


def _keywords(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function).parameters)[:-1]


@contextmanager
def override(
    cache_config: Config | None = None,
    calibrator_config: CalibratorConfig | None = None,
    *,
    speedup: float | None = None,
    num_inference_steps: int | None = None,
    offload: bool = False,
    min_computed_steps: int | None = None,
    **kwargs: object,
) -> Iterator[None]:
    """Give the cached calls inside the `with` block other settings, in this thread or task only.

    The arguments are those of `enable_cache`, and `speedup=1` is uncached. The innermost of several blocks wins.
    """
    checks.known("keyword", without_model_settings(kwargs), _keywords(override))
    settings = CacheSettings(cache_config, speedup, min_computed_steps, num_inference_steps, offload)
    if not settings.names_policy:
        raise TypeError("override needs a speedup or a cache_config")
    if isinstance(cache_config, BasicCacheConfig) or calibrator_config is not None:
        current = arguments.override(settings, calibrator_config)
    else:
        current = settings.override()
    with overrides.applied(current):
        yield
    if not current.used:
        _notes.warn_once(
            "no_effect",
            "override had no effect: no call inside it, in this thread or task, reached a pipeline or model that has"
            " been through enable_cache.",
        )


def disable_cache(pipe_or_adapter: Target | BlockAdapter) -> None:
    """Take off the cache, compilation and the attention backend. Harmless if none is on.

    The results are again those from before, bit for bit, but quantised weights and parallelism stay.
    """
    for owner in _owners(pipe_or_adapter):
        for target in (owner, *pipelines.denoisers(owner).values()):
            session.install(target, None)
        optimize.undo(owner)


def reset(pipe_or_model: Target | BlockAdapter) -> None:
    """Clear everything stored, in every thread: a bare transformer's next call is step 0. The settings stay."""
    for owner in _owners(pipe_or_model):
        session.reset(owner)


def summary(adapter_or_others: object, details: bool = False, logging: bool = True, **kwargs: object) -> Summary:
    """What the latest run computed and skipped. The list prints as a report, which `logging` also shows in a script."""
    for name in kwargs:  # cache-dit accepts any keyword
        hint = "".join(
            f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, ("details", "logging"), 1)
        )
        warnings.warn(f"summary ignores the keyword {name!r}{hint}", stacklevel=2)
    report = Summary(latest_stats(adapter_or_others, _owners(adapter_or_others)))
    if logging:
        show(report)
    return report
