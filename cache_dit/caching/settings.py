"""The arguments that choose a cache, checked, and the sessions and overrides that they stand for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cache_dit import checks
from cache_dit.caching import session
from cache_dit.caching.blocks.config import BasicCacheConfig
from cache_dit.caching.blocks.dbcache import BlockCache
from cache_dit.caching.layers import LayerCache, LayerCacheConfig
from cache_dit.caching.plans.sources import overridden, source_of
from cache_dit.caching.runtime.overrides import Override
from cache_dit.caching.runtime.run import Policy
from cache_dit.caching.steps.policy import StepCache
from cache_dit.models.protocols import Scheduler, Target

# `enable_cache`'s other settings. They change the model for all its callers, so no request can have its own.
MODEL_SETTINGS = ("parallelism_config", "attention_backend", "quantize_config", "compile")


@dataclass(frozen=True)
class CacheSettings:
    """The fields are `enable_cache`'s arguments of the same names. With none set, they stand for the default dial."""

    cache_config: object = None
    speedup: float | None = None
    min_computed_steps: int | None = None
    num_inference_steps: int | None = None
    offload: bool = False
    enable_separate_cfg: bool | None = None
    scheduler: Scheduler | None = None

    def __post_init__(self) -> None:
        checks.one_of("offload", self.offload, (True, False))
        checks.one_of("enable_separate_cfg", self.enable_separate_cfg, (True, False, None))
        if self.num_inference_steps is not None:
            checks.number("num_inference_steps", self.num_inference_steps, 1, whole=True)
        if isinstance(self.cache_config, BasicCacheConfig | LayerCacheConfig):
            for name in ("speedup", "min_computed_steps"):
                if (value := getattr(self, name)) is not None:
                    kind = type(self.cache_config).__name__
                    raise ValueError(f"give {name}={value!r} or a {kind}'s settings, not both")

    @property
    def names_policy(self) -> bool:
        """Whether they say which cache to use."""
        return any(value is not None for value in (self.cache_config, self.speedup, self.min_computed_steps))

    @property
    def describes_loop(self) -> bool:
        """Whether they say how to follow a bare model's loop."""
        return self.num_inference_steps is not None or self.scheduler is not None

    @property
    def calls_per_step(self) -> int | None:
        return None if self.enable_separate_cfg is None else 1 + self.enable_separate_cfg

    def policy(self) -> Policy:
        config = self.cache_config
        if isinstance(config, BasicCacheConfig):
            return BlockCache(config, self.offload)
        if isinstance(config, LayerCacheConfig):
            return LayerCache(config, self.offload)
        if source := source_of(config, self.speedup, self.min_computed_steps):
            return StepCache(source)  # it stores a few latents: nothing to offload
        hint = "; for the dial, write speedup=" if isinstance(config, int | float) else ""
        raise TypeError(
            f"cache_config must be a DBCacheConfig, LayerCacheConfig, Plan or list of plans; got {config!r:.80}{hint}"
        )

    def sessions(self, owners: Iterable[Target], by_default: bool = True) -> session.Prepared:
        """A checked session for each owner, which is not changed. Empty settings give none, unless `by_default`."""
        if not (by_default or self.names_policy or self.describes_loop):
            return []
        policy, counts = self.policy(), (self.num_inference_steps, self.calls_per_step)
        return [(owner, session.prepare(owner, policy, *counts)) for owner in owners]

    def override(self) -> Override:
        policy = self.policy()
        config = policy.source if isinstance(policy, StepCache) else self.cache_config

        def policy_for(target: Target) -> Policy:
            own = getattr(session.session_of(target), "policy", None)
            source = overridden(own.source, config) if isinstance(own, StepCache) else None
            return StepCache(source) if source else policy

        return Override(config, policy_for, self.num_inference_steps)


def without_model_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the empty entries of `load_configs` that only `enable_cache` takes. Others are refused."""
    for name in MODEL_SETTINGS:
        if keywords.get(name) is not None:
            raise ValueError(f"{name} can only be set by enable_cache; got {keywords[name]!r:.80}")
    return {name: value for name, value in keywords.items() if name not in MODEL_SETTINGS}
