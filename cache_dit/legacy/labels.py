"""A cache's results in cache-dit's forms: a list of `CacheStats`, and a short label for file names and tables."""

from dataclasses import replace

from cache_dit import optimize, parallel
from cache_dit.caching import scheduler, session
from cache_dit.caching.blocks.config import BasicCacheConfig, CacheType
from cache_dit.caching.blocks.dbcache import BlockCache
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.samplers import sampler
from cache_dit.legacy import settings
from cache_dit.legacy.adapter import targets
from cache_dit.models import pipelines


def latest_stats(target: object) -> list[CacheStats]:
    """The latest run's entries, or one empty entry. An adapter gets none for single stacks."""
    for wrapper in (sampler, scheduler):
        if (own := wrapper.latest_stats(target)) is not None:
            return own or [CacheStats()]
    entries = []
    for owner in [] if target is None else targets(target):
        model = next(iter(pipelines.denoisers(owner).values()))
        config = parallel.config_of(model) or getattr(model, "_parallelism_config", None)  # a server's own label
        wanted = [stats for stats in session.latest(owner) if owner is target or not stats.stack]
        applied, notes = optimize.applied(owner), optimize.notes(owner)
        for stats in wanted or [CacheStats()] * bool(applied):
            stats = replace(stats, notes=[*stats.notes, *notes], reasons=[*stats.reasons, *notes.values()])
            entries.append(replace(stats, parallelism_config=config, optimizations=applied))
    return entries or [CacheStats()]


def strify(adapter_or_others: object) -> str:
    """Such as `DBCache_F1B0_W2I1M0MC0_R0.1_CFG0_T1O2_S14`; empty for something uncached.

    Takes a pipeline, model or adapter, what `summary` returns or an entry of it, or a dict of settings.
    """
    stats = _stats(adapter_or_others)
    if not stats.cache_options:
        return ""
    config, calibrator = stats.cache_options.get("cache_config"), stats.cache_options.get("calibrator_config")
    if isinstance(config, BasicCacheConfig):
        parts = [config.strify()]
        if config.cache_type is CacheType.DBPrune and stats.pruned_ratio is not None:
            parts.append(f"P{round(stats.pruned_ratio * 100, 2)}")
        parts.append(calibrator.strify() if calibrator else "T0O0")
    else:
        parts = ["Layers" if config else "Steps", f"X{stats.speedup:.2f}"]
    if stats.parallelism_config is not None:
        parts.append(stats.parallelism_config.strify())
    if stats.accumulated_cached_steps:
        parts.append(f"S{stats.accumulated_cached_steps}")
    return "_".join(parts)


def _stats(source: object) -> CacheStats:
    if isinstance(source, list):
        source = source[0] if source else None
    if isinstance(source, CacheStats):
        return source
    if isinstance(source, dict):
        return CacheStats(settings.load_options(source))
    stats = latest_stats(source)[-1]
    if source is None or stats.cache_options:
        return stats
    owner = targets(source)[-1]  # it has not run yet, so the settings are all there is
    policy = getattr(session.session_of(owner), "policy", None)
    if not isinstance(policy, BlockCache):
        return stats
    stack = next((own[0] for own in reversed(list(policy.given.values())) if own), None)
    return CacheStats({"cache_config": (stack or policy).config, "calibrator_config": stack and stack.calibrator})
