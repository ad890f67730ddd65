"""The block cache's settings, with the fields and defaults of cache-dit 1.5.3."""

import copy
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, TypeVar

import torch

from cache_dit import checks

_Self = TypeVar("_Self", bound="Settings")


class CacheType(Enum):
    NONE = "NONE"
    DBCache = "DBCache"
    DBPrune = "DBPrune"

    def __str__(self) -> str:
        return self.value


@dataclass
class Settings:
    """None is legal in any field. It means "not said", which makes partial overrides possible."""

    def update(self: _Self, **values: Any) -> _Self:
        checks.known("setting", values, self.as_dict())
        vars(self).update({name: value for name, value in values.items() if value is not None})
        return self

    def reset(self: _Self, **values: Any) -> _Self:
        checks.known("setting", values, self.as_dict())
        vars(self).update(dict.fromkeys(self.as_dict()))
        return self.update(**values)

    def empty(self: _Self, **values: Any) -> _Self:
        return self.reset(**values)

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass
class BasicCacheConfig(Settings):
    """Always run the first `Fn` and the last `Bn` blocks; skip the rest while the first ones' residual holds still."""

    cache_type: CacheType = CacheType.DBCache
    Fn_compute_blocks: int = 8
    Bn_compute_blocks: int = 0
    residual_diff_threshold: float = 0.08
    max_accumulated_residual_diff_threshold: float | None = None
    max_warmup_steps: int = 8
    warmup_interval: int = 1
    max_cached_steps: int = -1
    max_continuous_cached_steps: int = -1
    enable_separate_cfg: bool | None = None
    cfg_compute_first: bool = False
    cfg_diff_compute_separate: bool = True
    num_inference_steps: int | None = None
    steps_computation_mask: list[int] | None = None
    steps_computation_policy: str = "dynamic"
    force_refresh_step_hint: int | None = None
    force_refresh_step_policy: str = "once"


@dataclass
class DBCacheConfig(BasicCacheConfig):
    pass


_LEAST = {
    "Fn_compute_blocks": 1,
    "Bn_compute_blocks": 0,
    "max_warmup_steps": 0,
    "warmup_interval": 1,
    "max_cached_steps": -1,
    "max_continuous_cached_steps": -1,
    "num_inference_steps": 1,
    "force_refresh_step_hint": 1,
}


def settled(config: BasicCacheConfig) -> BasicCacheConfig:
    """A checked copy with defaults where nothing was said. Fields can be assigned at any time, so enabling checks."""
    checks.known("setting", [name for name in vars(config) if not name.startswith("_")], config.as_dict())
    config = type(config)().update(**copy.deepcopy(config.as_dict()))
    if isinstance(config.residual_diff_threshold, torch.Tensor):
        config.residual_diff_threshold = config.residual_diff_threshold.item()
    for name, value in config.as_dict().items():
        if value is not None and (name in _LEAST or name.endswith("threshold")):
            checks.number(name, value, _LEAST.get(name, 0), whole=name in _LEAST)
    for name in ("enable_separate_cfg", "cfg_compute_first", "cfg_diff_compute_separate"):
        checks.one_of(name, getattr(config, name), (True, False, None))
    checks.one_of("steps_computation_policy", config.steps_computation_policy, ("dynamic", "static"))
    checks.one_of("force_refresh_step_policy", config.force_refresh_step_policy, ("once", "repeat"))
    if config.steps_computation_mask is not None:
        config.steps_computation_mask = list(config.steps_computation_mask)
        for entry in config.steps_computation_mask:
            checks.one_of("each entry of steps_computation_mask", entry, (0, 1))
    if config.cfg_compute_first and config.cfg_diff_compute_separate:
        raise ValueError("cfg_compute_first=True needs cfg_diff_compute_separate=False")
    return config
