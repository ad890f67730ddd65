"""`refresh_context`: how servers start each request, and change a cache's settings in place."""

from dataclasses import replace
from typing import Any

from torch.nn import Module

from cache_dit import checks
from cache_dit.caching import session
from cache_dit.caching.bare.run import BARE
from cache_dit.caching.bare.session import ModelSession
from cache_dit.caching.blocks.config import BasicCacheConfig, CacheType, DBCacheConfig, validated
from cache_dit.caching.blocks.dbcache import BlockCache
from cache_dit.caching.blocks.stack import Stack
from cache_dit.caching.plans.sources import source_of
from cache_dit.caching.runtime.run import Policy
from cache_dit.caching.settings import CacheSettings, without_model_settings
from cache_dit.legacy import arguments, masks, settings, translate
from cache_dit.legacy.adapter import targets
from cache_dit.logger import init_logger
from cache_dit.models import pipelines

logger = init_logger(__name__)

Settings = tuple[Policy, int | None, int | None]  # a session's policy, steps, and calls in a step
_KEYWORDS = ("speedup", "min_computed_steps", "cache_config", "calibrator_config")


def refresh_context(transformer: Any, *, verbose: bool = False, **kwargs: Any) -> None:
    """Start the cache of a bare transformer, or of an adapter's, afresh, with these settings merged in for good.

    Give `speedup`, or a block cache's plain fields, or else `cache_config=` and `calibrator_config=`. A pipeline starts
    afresh at every call, and takes only a `speedup` or plans.
    """
    kwargs = without_model_settings(kwargs)
    checks.known("keyword", kwargs, (*_KEYWORDS, *settings.CACHE_KEYS, *settings.CALIBRATOR_KEYS))
    speedup, config = kwargs.pop("speedup", None), kwargs.pop("cache_config", None)
    fewest, calibrator = kwargs.pop("min_computed_steps", None), kwargs.pop("calibrator_config", None)
    turns_dial = speedup is not None or fewest is not None
    given, switched_on = settings.from_keywords(kwargs)
    if isinstance(config, BasicCacheConfig) and turns_dial and _only_counts(config):
        given, config = replace(given).update(**config.as_dict()), None
    dial: Policy | None = None
    turns_off = getattr(config, "cache_type", None) is CacheType.NONE
    if turns_dial or turns_off or (config is not None and source_of(config)):
        dial = arguments.plain(CacheSettings(config, speedup, fewest), calibrator or switched_on).policy()
        if not _only_counts(given):
            raise ValueError("give a speedup or a plan, or a block cache's settings, not both")
        config = given
    elif config is None:
        config, calibrator = given, calibrator or switched_on
    elif kwargs:
        logger.warning("refresh_context ignores %s, since it was given cache_config.", ", ".join(kwargs))
    translate.check_kind(config)
    if config.num_inference_steps == 0:  # a server's share of the steps for one of two transformers
        config = replace(config, num_inference_steps=None)

    changes: list[tuple[Any, session.Session, Settings]] = []
    for owner in _owners(transformer):  # all are checked before any is changed
        live = None if owner is None else session.session_of(owner)
        if isinstance(live, ModelSession):
            changes.append((owner, live, _merged(owner, live, dial, config, calibrator)))
        elif live and dial:
            changes.append((owner, live, (dial, None, None)))
        elif live:
            logger.warning("refresh_context does nothing here: a pipeline takes these settings from enable_cache.")
        else:
            logger.warning("refresh_context does nothing here: it is for a transformer that has a cache of its own.")
    for owner, live, (policy, steps, calls_per_step) in changes:
        live.policy = policy
        if isinstance(live, ModelSession):
            live.steps, live.calls_per_step = steps, calls_per_step
        if isinstance(policy, BlockCache):
            session.expose_manager(owner, policy.manager)
        session.reset(owner)
        if verbose:
            logger.info("Refreshed the cache of %s for %s steps.", type(owner).__name__, steps)


def _owners(target: object) -> list[Any]:
    """What holds the caches: the target, an adapter's models, or those models of an uncached pipeline that have one."""
    owners: list[Any] = []
    for owner in targets(target):
        models = [] if owner is None else pipelines.denoisers(owner).values()
        cached = [model for model in models if session.session_of(model)]
        owners += cached if cached and not session.session_of(owner) else [owner]
    return owners


def _only_counts(config: BasicCacheConfig) -> bool:
    """Whether it sets nothing of a block cache. SGLang always names a policy for the mask, even with no mask."""
    neutral = ("num_inference_steps", "enable_separate_cfg", "steps_computation_policy")
    return all(value is None for name, value in config.as_dict().items() if name not in neutral)


def _merged(
    model: Module, live: ModelSession, dial: Policy | None, config: BasicCacheConfig, calibrator: object
) -> Settings:
    policy, steps, calls_per_step = dial or live.policy, live.steps, live.calls_per_step
    if not isinstance(policy, BlockCache):
        if calibrator is None and _only_counts(config):
            counts = validated(replace(config, steps_computation_policy="dynamic"))
            flag = counts.enable_separate_cfg
            return policy, counts.num_inference_steps or steps, calls_per_step if flag is None else 1 + flag
        separate = None if calls_per_step is None else calls_per_step == 2  # such settings build on cache-dit's default
        policy = BlockCache(DBCacheConfig(num_inference_steps=steps, enable_separate_cfg=separate))
    before = policy.stacks(BARE, model)
    stacks = [translate.modified(_mask_refitted(stack, config), config, calibrator) for stack in before]
    policy = replace(policy, given={BARE: stacks})
    policy.check({BARE: model})
    return policy, *translate.counts(stacks)


def _mask_refitted(stack: Stack, override: BasicCacheConfig) -> Stack:
    """Fit the stack's `steps_computation_mask` to a new number of steps, or drop it."""
    mask, steps = stack.config.steps_computation_mask, override.num_inference_steps
    if mask is None or override.steps_computation_mask is not None:
        return stack
    if steps is None or steps in (len(mask), stack.config.num_inference_steps):
        return stack
    refitted = masks.refitted(mask, steps)
    if refitted is None:
        logger.warning("Dropping the mask of %d steps; pass a steps_computation_mask for %d.", len(mask), steps)
    return replace(stack, config=replace(stack.config, steps_computation_mask=refitted))
