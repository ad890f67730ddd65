"""cache-dit's short label for a cache's settings and results, for file names and tables."""

from cache_dit.caching import session
from cache_dit.caching.blocks.config import BasicCacheConfig, CacheType
from cache_dit.caching.blocks.dbcache import BlockCache
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.summary import latest_stats
from cache_dit.legacy import settings
from cache_dit.legacy.adapter import targets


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
    stats = latest_stats(source, targets(source))[-1]
    if source is None or stats.cache_options:
        return stats
    owner = targets(source)[-1]  # it has not run yet, so the settings are all there is
    policy = getattr(session.session_of(owner), "policy", None)
    if not isinstance(policy, BlockCache):
        return stats
    stack = next((own[0] for own in reversed(list(policy.given.values())) if own), None)
    return CacheStats({"cache_config": (stack or policy).config, "calibrator_config": stack and stack.calibrator})
