"""Turn adapters, modifiers, calibrators and keywords into the block cache's stacks."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.nn import Module

from cache_dit import checks, hooks, trees
from cache_dit.caching import session
from cache_dit.caching.bare.run import BARE
from cache_dit.caching.blocks import calibrators
from cache_dit.caching.blocks.calibrators import CalibratorConfig
from cache_dit.caching.blocks.config import BasicCacheConfig, CacheType, DBCacheConfig, validated, with_defaults
from cache_dit.caching.blocks.dbcache import BlockCache
from cache_dit.caching.blocks.prune import DBPruneConfig, Prune
from cache_dit.caching.blocks.stack import Stack
from cache_dit.caching.runtime import deferred
from cache_dit.hooks import Call, HookOrder
from cache_dit.legacy import settings
from cache_dit.legacy.adapter import BlockAdapter, flat, paths_of, targets
from cache_dit.legacy.families import BlockAdapterRegister, plain_adapter
from cache_dit.logger import init_logger
from cache_dit.models import pipelines

logger = init_logger(__name__)


class ParamsModifier:
    """Settings for one stack. Each field that is not None wins, so write `DBCacheConfig().reset(field=value)`."""

    def __init__(
        self,
        cache_config: BasicCacheConfig | None = None,
        calibrator_config: CalibratorConfig | None = None,
        **kwargs: object,
    ) -> None:
        self.cache_config, self.calibrator_config = with_keywords(cache_config, calibrator_config, kwargs)


Modifiers = ParamsModifier | Sequence[ParamsModifier] | Sequence[Sequence[ParamsModifier]] | None


def with_keywords(
    config: object, calibrator: object, keywords: Mapping[str, object], others: Iterable[str] = (), stacklevel: int = 3
) -> tuple[object, object]:
    """The two configs, with cache-dit's deprecated keywords applied. `others` are suggested for a misspelt one."""
    checks.known("keyword", keywords, (*others, *settings.CACHE_KEYS, *settings.CALIBRATOR_KEYS))
    given, switched_on = settings.from_keywords(keywords)
    if names := [name for name, value in keywords.items() if value is not None]:
        advice = "set it in cache_config= or calibrator_config="
        warnings.warn(f"the keyword {names[0]} is deprecated; {advice}", DeprecationWarning, stacklevel=stacklevel)
    if any(value is not None for value in given.as_dict().values()):
        config = _overlaid(DBCacheConfig() if config is None else config, given)
    if not switched_on and {"enable_taylorseer", "enable_encoder_taylorseer"}.intersection(names):
        switched_on = settings.calibrator_of("taylorseer", keywords)
    return config, switched_on or calibrator


def check_kind(config: object) -> None:
    if not isinstance(config, BasicCacheConfig):
        raise TypeError(f"these settings go with a DBCacheConfig or DBPruneConfig; got {config!r:.80}")
    with_defaults(config)


def _overlaid(base: Any, override: Any) -> BasicCacheConfig:
    """A copy of `base` with the fields that `override` sets, of the class that its `cache_type` asks for."""
    check_kind(base)
    check_kind(override)
    given = {name: value for name, value in override.as_dict().items() if value is not None}
    values = base.as_dict() | given
    if CacheType(values["cache_type"] or type(base).cache_type) is CacheType.DBPrune:
        return DBPruneConfig().reset(**values)
    config = DBCacheConfig() if isinstance(base, DBPruneConfig) else type(base)()
    if unused := [
        name for name in given if name not in config.as_dict() and given[name] != getattr(DBPruneConfig(), name)
    ]:
        raise ValueError(f"{unused[0]}={given[unused[0]]!r} needs cache_type=DBPrune")
    return config.reset(**{name: values[name] for name in config.as_dict()})


def modified(stack: Stack, config: object, calibrator: object) -> Stack:
    config = validated(_overlaid(stack.config, DBCacheConfig().reset() if config is None else config))
    if isinstance(config, DBPruneConfig):
        config._check()
    forward_cls = Prune if config.cache_type is CacheType.DBPrune else None
    merged = calibrators.merged(stack.calibrator, calibrator)
    return replace(stack, config=config, calibrator=merged, forward_cls=forward_cls)


def prepare(
    target: object, config: BasicCacheConfig, calibrator: object, given: Modifiers, offload: bool
) -> tuple[session.Prepared, BlockAdapter]:
    """The sessions to install, each with its owner, and the adapter that they follow. Nothing is changed."""
    if not isinstance(adapter := target, BlockAdapter):
        (target,) = targets(target)
        adapter = BlockAdapterRegister._registered(target) or plain_adapter(target)
    modifiers = flat(adapter.params_modifiers) or flat(given)
    if wrong := [modifier for modifier in modifiers if not isinstance(modifier, ParamsModifier)]:
        raise TypeError(f"params_modifiers must hold ParamsModifier objects; got {wrong[0]!r:.80}")
    base = modified(Stack((), config), None, calibrator)
    adapter = adapter._normalized(0 if modifiers else base.config.Fn_compute_blocks + base.config.Bn_compute_blocks)

    stacks: dict[Module, list[Stack]] = {}
    two_calls = adapter.has_separate_cfg and not _has_scheduler(adapter.pipe)
    for model, own, patterns in zip(adapter.transformer, adapter.blocks, adapter.forward_pattern, strict=True):
        stacks[model] = []
        for members, pattern in zip(own, patterns, strict=True):
            modifier = modifiers.pop(0) if modifiers else ParamsModifier()
            stack = replace(base, paths=paths_of(model, members), wiring=pattern.wiring if pattern else ())
            stack = modified(stack, modifier.cache_config, modifier.calibrator_config)
            if stack.config.enable_separate_cfg is None and two_calls:
                stack.config.enable_separate_cfg = True
            stacks[model] += [stack] * (stack.config.cache_type is not CacheType.NONE)
    if modifiers:
        logger.warning("The last %d of params_modifiers have no stack of blocks to apply to.", len(modifiers))

    policy = BlockCache(base.config, offload)
    if not adapter._has_pipe():
        return [(model, _counting(model, policy, own)) for model, own in stacks.items()], adapter
    return [(adapter.pipe, _following(adapter, policy, stacks))], adapter


def _following(adapter: BlockAdapter, policy: BlockCache, stacks: dict[Module, list[Stack]]) -> session.Session:
    left = {trees.unwrapped(model): own for model, own in stacks.items()}
    models = pipelines.denoisers(adapter.pipe)
    policy = replace(policy, given={name: left.pop(trees.unwrapped(model), []) for name, model in models.items()})
    if left:
        raise ValueError(
            f"this {type(next(iter(left))).__name__} is not the pipe's {' or '.join(models)};"
            " leave pipe= out, and call refresh_context(transformer) before each generation"
        )
    follower = session.prepare(adapter.pipe, policy)
    return follower if _has_scheduler(adapter.pipe) else _CountingPipeline(policy)


def _has_scheduler(pipe: object) -> bool:
    return hasattr(getattr(pipe, "scheduler", None), "step")


def counts(stacks: list[Stack]) -> tuple[int | None, int | None]:
    """A bare model's steps in a run and calls in a step, from the first stack that gives each."""
    steps = next(filter(None, (stack.config.num_inference_steps for stack in stacks)), None)
    flags = [stack.config.enable_separate_cfg for stack in stacks]
    return steps, next((1 + flag for flag in flags if flag is not None), None)


def _counting(model: Module, policy: BlockCache, stacks: list[Stack]) -> session.Session:
    return session.prepare(model, replace(policy, given={BARE: stacks}), *counts(stacks))


class _CountingPipeline(session.PipelineSession):
    """A pipeline with no scheduler to follow: during each of its calls, its models follow their own."""

    portable = False
    policy: BlockCache

    def __call__(self, call: Call) -> object:
        models = pipelines.denoisers(call.target)
        sessions = {m: _counting(m, self.policy, self.policy.stacks(name, m)) for name, m in models.items()}
        for each in sessions.values():
            each.notes = self.notes

        def finish(*_: object) -> None:
            self.runs.set([stats for model in models.values() for stats in session.latest(model)].copy)
            for each in sessions.values():
                each.reset()

        return deferred.run(call, lambda: hooks.scoped(HookOrder.STEPS, sessions), finish)
