"""Switch a cache on and off, and ask what it did."""

import dataclasses
import inspect
from typing import Any

from cache_dit import checks, parallel, pipelines, session
from cache_dit.caching.config import BasicCacheConfig, settled
from cache_dit.caching.dbcache import BlockCache
from cache_dit.caching.layers import LayerCache, LayerCacheConfig
from cache_dit.caching.plan import Plan
from cache_dit.caching.steps import StepCache
from cache_dit.caching.trajectory import Dial
from cache_dit.logger import init_logger
from cache_dit.run import Policy
from cache_dit.summary import CacheStats, Summary

logger = init_logger(__name__)


def enable_cache(
    pipe_or_adapter: Any = None,
    cache_config: BasicCacheConfig | LayerCacheConfig | Plan | None = None,
    calibrator_config: Any = None,
    params_modifiers: Any = None,
    parallelism_config: parallel.ParallelismConfig | None = None,
    attention_backend: str | None = None,
    quantize_config: Any = None,
    *,
    speedup: float | None = None,
    num_inference_steps: int | None = None,
    enable_separate_cfg: bool | None = None,
    offload: bool = False,
    **kwargs: Any,
) -> Any:
    """Make a pipeline, or a bare transformer, do less work for nearly the same result. Returns its first argument.

    With nothing set, about half of the steps are skipped. `speedup` sets how many times less work is done; a
    `cache_config` chooses another policy instead. A bare transformer needs `num_inference_steps`, and takes
    `enable_separate_cfg=True` to mean two calls a step. `offload` keeps a block or layer cache in host memory.
    The other arguments are those of cache-dit 1.5.3. Enabling again replaces the settings.
    """
    target = pipe_or_adapter
    if target is None:
        raise ValueError("enable_cache needs a pipeline or a transformer; got None")
    checks.known("keyword", kwargs, list(inspect.signature(enable_cache).parameters)[:-1])
    checks.one_of("offload", offload, (True, False))
    checks.one_of("enable_separate_cfg", enable_separate_cfg, (True, False, None))
    if num_inference_steps is not None:
        checks.number("num_inference_steps", num_inference_steps, 1, whole=True)
    if isinstance(cache_config, BasicCacheConfig):
        cache_config = settled(cache_config).update(
            num_inference_steps=num_inference_steps, enable_separate_cfg=enable_separate_cfg
        )
        num_inference_steps, enable_separate_cfg = cache_config.num_inference_steps, cache_config.enable_separate_cfg

    # Everything that can be refused comes first, so that a failure leaves the target as it was.
    cache = None
    if cache_config is not None or speedup is not None or parallelism_config is None:
        calls_per_step = None if enable_separate_cfg is None else 1 + enable_separate_cfg
        cache = session.prepare(target, _policy(cache_config, speedup, offload), num_inference_steps, calls_per_step)
    if parallelism_config is not None:
        parallel.apply_config(target, parallelism_config)
    if cache:
        session.install(target, cache)
    return target


def _policy(config: Any, speedup: float | None, offload: bool) -> Policy:
    if speedup is not None:
        checks.number("speedup", speedup, 1)
        if config is not None:
            raise ValueError(f"give speedup={speedup!r} or cache_config={type(config).__name__}, not both")
    if config is None or isinstance(config, Plan):
        return StepCache(Dial(speedup) if config is None else config)  # it stores a few latents: nothing to offload
    if isinstance(config, BasicCacheConfig):
        return BlockCache(config, offload)
    if isinstance(config, LayerCacheConfig):
        return LayerCache(config, offload)
    hint = "; for the dial, write speedup=" if isinstance(config, int | float) else ""
    raise TypeError(f"cache_config must be a DBCacheConfig, LayerCacheConfig or Plan; got {config!r}{hint}")


def disable_cache(pipe_or_adapter: Any) -> None:
    """Restore the uncached behaviour, bit for bit. Harmless if no cache is on; context parallelism stays."""
    for target in (pipe_or_adapter, *pipelines.denoisers(pipe_or_adapter).values()):
        session.install(target, None)


def reset(pipe_or_model: Any) -> None:
    """Clear everything stored, in every thread: a bare transformer's next call is step 0. The settings stay."""
    session.reset(pipe_or_model)


def summary(adapter_or_others: Any, details: bool = False, logging: bool = True, **kwargs: Any) -> list[CacheStats]:
    """What the latest run computed and skipped. The list prints as a report, which `logging` also logs at info level."""
    entries = [] if adapter_or_others is None else session.latest(adapter_or_others)
    if entries:
        models = pipelines.denoisers(adapter_or_others).values()
        config = parallel.config_of(next(iter(models)))
        entries = [dataclasses.replace(stats, parallelism_config=config) for stats in entries]
    report = Summary(entries or [CacheStats()])
    if logging:
        logger.info("%s", report)
    return report
