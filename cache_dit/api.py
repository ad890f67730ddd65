"""Enable and disable a cache, and report what it did."""

import copy
import difflib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cache_dit import checks, parallel
from cache_dit.caching.blocks.calibrators import CalibratorConfig
from cache_dit.caching.blocks.config import BasicCacheConfig
from cache_dit.caching.blocks.dbcache import BlockCache
from cache_dit.caching.layers import LayerCache, LayerCacheConfig
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.sources import source_of
from cache_dit.caching.runtime import overrides, session
from cache_dit.caching.runtime.run import Policy
from cache_dit.caching.runtime.stats import Summary
from cache_dit.caching.steps.dial import Dial
from cache_dit.caching.steps.policy import StepCache
from cache_dit.legacy import arguments, labels, settings, translate, tuning
from cache_dit.legacy.adapter import BlockAdapter, targets
from cache_dit.legacy.translate import Modifiers
from cache_dit.logger import Notes, show
from cache_dit.models import pipelines
from cache_dit.models.protocols import Scheduler, Target

Config = BasicCacheConfig | LayerCacheConfig | Plan | Sequence[Plan] | Dial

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
    **kwargs: object,
) -> Any:
    """Make a pipeline, or a bare transformer, do less work for nearly the same result. Returns its first argument.

    With nothing set, about half of the steps are skipped. `speedup` sets how many times less work is done; a
    `cache_config` chooses another policy instead. A bare transformer needs the `scheduler` that its loop steps, or
    else `num_inference_steps`. `offload` keeps a block or layer cache in host memory.
    The other arguments are those of cache-dit 1.5.3. Enabling again replaces the settings.
    """
    if pipe_or_adapter is None:
        pipe_or_adapter = kwargs.pop("pipe", None)  # type: ignore[assignment]
    # Everything that can be refused comes before `install`, so that a failure leaves the target as it was.
    request = arguments.resolve(
        pipe_or_adapter, cache_config, calibrator_config, params_modifiers, parallelism_config, attention_backend,
        quantize_config, speedup, num_inference_steps, enable_separate_cfg, offload, scheduler, kwargs,
    )  # fmt: skip
    sessions = _sessions(request, speedup, offload, scheduler)
    _parallelize(pipe_or_adapter, parallelism_config, attention_backend)
    for owner, cache in sessions:
        session.install(owner, cache)
    return request.finish()


def _sessions(
    request: arguments.Request, speedup: float | None, offload: bool, scheduler: Scheduler | None
) -> session.Prepared:
    sessions = request.sessions
    if sessions is None:
        policy = _policy(Dial(speedup) if request.config is None else request.config, offload)
        counts = request.steps, request.calls_per_step
        sessions = [(owner, session.prepare(owner, policy, *counts)) for owner in targets(request.target)]
    for owner, cache in sessions if scheduler is not None else ():
        session.give_scheduler(owner, cache, scheduler)
    return sessions


def _policy(config: object, offload: bool) -> Policy:
    if source := source_of(config):
        return StepCache(source)  # it stores a few latents: nothing to offload
    if isinstance(config, BasicCacheConfig):
        return BlockCache(config, offload)
    if isinstance(config, LayerCacheConfig):
        return LayerCache(config, offload)
    hint = "; for the dial, write speedup=" if isinstance(config, int | float) else ""
    raise TypeError(
        f"cache_config must be a DBCacheConfig, LayerCacheConfig, Plan or list of plans; got {config!r:.80}{hint}"
    )


@contextmanager
def override(
    cache_config: Config | None = None,
    calibrator_config: CalibratorConfig | None = None,
    *,
    speedup: float | None = None,
    num_inference_steps: int | None = None,
    offload: bool = False,
    **kwargs: object,
) -> Iterator[None]:
    """Give the cached calls inside the `with` block other settings, in this thread or task only.

    The arguments are those of `enable_cache`, and `speedup=1` is exact. The innermost of several blocks wins.
    """
    checks.known("keyword", settings.without_other_sections(kwargs), list(inspect.signature(override).parameters)[:-1])
    checks.one_of("offload", offload, (True, False))
    if cache_config is None and speedup is None:
        raise TypeError("override needs a speedup or a cache_config")
    current = _as_override(*arguments.checked(cache_config, calibrator_config, speedup, num_inference_steps), offload)
    with overrides.applied(current):
        yield
    if not current.used:
        _notes.warn_once(
            "override had no effect: no call inside it, in this thread or task, reached a pipeline or model that has"
            " been through enable_cache."
        )


def _as_override(
    config: object, calibrator: CalibratorConfig | None, steps: int | None, offload: bool
) -> overrides.Override:
    if not isinstance(config, BasicCacheConfig):
        policy = _policy(config, offload)
        return overrides.Override(config, lambda target: policy, steps)

    def policy_for(target: Target) -> Policy:  # a block cache's stacks depend on the model
        ((_, cache),), _ = translate.prepare(target, config, calibrator, None, offload)
        assert cache is not None
        return cache.policy

    calls_per_step = None if config.enable_separate_cfg is None else 1 + config.enable_separate_cfg
    return overrides.Override(config, policy_for, steps, calls_per_step)


def _parallelize(target: object, config: parallel.ParallelismConfig | None, attention_backend: str | None) -> None:
    """Enable context parallelism, and set the attention backend. A backend named in `config` wins."""
    if config is None:
        return tuning.set_attn_backend(target, attention_backend)
    if isinstance(config, parallel.ParallelismConfig) and config.attention_backend is None:
        config = copy.copy(config)
        config.attention_backend = attention_backend
    for owner in targets(target):
        parallel.apply_config(owner, config)


def disable_cache(pipe_or_adapter: Target | BlockAdapter) -> None:
    """Restore the uncached behaviour, bit for bit. Harmless if no cache is on; context parallelism stays."""
    for owner in targets(pipe_or_adapter):
        for target in (owner, *pipelines.denoisers(owner).values()):
            session.install(target, None)


def reset(pipe_or_model: Target | BlockAdapter) -> None:
    """Clear everything stored, in every thread: a bare transformer's next call is step 0. The settings stay."""
    for owner in targets(pipe_or_model):
        session.reset(owner)


def summary(adapter_or_others: object, details: bool = False, logging: bool = True, **kwargs: object) -> Summary:
    """What the latest run computed and skipped. The list prints as a report, which `logging` also shows in a script."""
    for name in kwargs:  # cache-dit accepts any keyword
        hint = "".join(
            f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, ("details", "logging"), 1)
        )
        warnings.warn(f"summary ignores the keyword {name!r}{hint}", stacklevel=2)
    report = Summary(labels.latest_stats(adapter_or_others))
    if logging:
        show(report)
    return report
