"""The door for cache-dit's arguments. `api` comes here only when it is given one of them."""

import functools
from collections.abc import Callable
from dataclasses import replace

from cache_dit.caching.blocks import calibrators
from cache_dit.caching.blocks.calibrators import CalibratorConfig
from cache_dit.caching.blocks.config import BasicCacheConfig, CacheType, DBCacheConfig, validated
from cache_dit.caching.blocks.decision import CachedContextManager
from cache_dit.caching.runtime.overrides import Override
from cache_dit.caching.runtime.run import Policy
from cache_dit.caching.session import Prepared, expose_manager
from cache_dit.caching.settings import CacheSettings
from cache_dit.legacy import families, translate
from cache_dit.legacy.adapter import BlockAdapter, targets
from cache_dit.models import pipelines
from cache_dit.models.protocols import Target

_BLOCKS_ONLY = "calibrator_config and params_modifiers go with a DBCacheConfig or a DBPruneConfig only"


def sessions(
    target: object,
    settings: CacheSettings,
    config: object,
    calibrator: object,
    modifiers: translate.Modifiers,
    by_default: bool,
) -> tuple[Prepared, Callable[[], object]]:
    """What `enable_cache` is to install, and a function to call after that for its result. Nothing is changed yet."""
    settings, owners = replace(settings, cache_config=config), targets(target)

    # With no `cache_config`, an argument that belongs to the block cache asks for its defaults.
    is_adapter = owners[0] is not target
    tuned = calibrator is not None or modifiers or getattr(target, "params_modifiers", None)
    flag_alone = settings.enable_separate_cfg is not None and not settings.describes_loop
    if not settings.names_policy and (tuned or flag_alone or (is_adapter and by_default)):
        config = DBCacheConfig()

    if not isinstance(config, BasicCacheConfig):
        if tuned:
            raise ValueError(_BLOCKS_ONLY)
        return settings.sessions(owners, by_default), lambda: target
    config = validated(config).update(
        num_inference_steps=settings.num_inference_steps, enable_separate_cfg=settings.enable_separate_cfg
    )
    if config.cache_type is CacheType.NONE:
        return [(owner, None) for owner in owners], lambda: target
    if config.cache_type is CacheType.DBPrune or tuned or is_adapter or families.is_registered(target):
        prepared, adapter = translate.prepare(target, config, calibrator, modifiers, settings.offload)
        return prepared, functools.partial(_finish, target, adapter)
    return _with_counts(settings, config).sessions(owners), functools.partial(_finish, target, None)


def _with_counts(settings: CacheSettings, config: BasicCacheConfig) -> CacheSettings:
    """A block cache's config holds a bare model's counts itself."""
    steps, separate_cfg = config.num_inference_steps, config.enable_separate_cfg
    return replace(settings, cache_config=config, num_inference_steps=steps, enable_separate_cfg=separate_cfg)


def _finish(target: object, adapter: BlockAdapter | None) -> object:
    """Once a block cache is on, expose its managers and normalize the user's adapter."""
    for model in adapter.transformer if adapter else pipelines.denoisers(target).values():
        expose_manager(model, CachedContextManager())
    return target._adopt(adapter) if adapter and isinstance(target, BlockAdapter) else target


def plain(settings: CacheSettings, calibrator: object) -> CacheSettings:
    """Settings that are no block cache's. `CacheType.NONE` becomes a dial that skips nothing."""
    if isinstance(settings.cache_config, BasicCacheConfig):
        return replace(settings, cache_config=None, speedup=1)
    if calibrator is not None:
        raise ValueError(_BLOCKS_ONLY)
    return settings


def override(settings: CacheSettings, calibrator: CalibratorConfig | None) -> Override:
    if not isinstance(settings.cache_config, BasicCacheConfig):
        return plain(settings, calibrator).override()
    config = validated(settings.cache_config).update(num_inference_steps=settings.num_inference_steps)
    calibrators.merged(None, calibrator)
    settings = _with_counts(settings, config)
    if config.cache_type is CacheType.NONE:
        return plain(settings, calibrator).override()

    def policy_for(target: Target) -> Policy:  # a block cache's stacks depend on the model
        ((_, cache),), _ = translate.prepare(target, config, calibrator, None, settings.offload)
        assert cache is not None
        return cache.policy

    return Override(config, policy_for, settings.num_inference_steps, settings.calls_per_step)
