"""When a block cache may skip: warm-up, mask, limits, and the relative L1 distance from the last computed step."""

import itertools
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from cache_dit import ranks
from cache_dit.caching.blocks.config import BasicCacheConfig


@dataclass
class Decisions:
    """The decisions so far, for one stack and branch."""

    step: int = -1
    skipped: list[int] = field(default_factory=list)
    distances: dict[int, Any] = field(default_factory=dict)
    accumulated: float = 0.0  # the sum of the positive distances

    @property
    def streak(self) -> int:
        """Skips in a row, up to the step before this one."""
        return next(n for n in itertools.count() if self.step - 1 - n not in self.skipped)

    def record(self, distance: float) -> None:
        if self.step not in self.distances:
            self.distances[self.step] = distance
            self.accumulated += distance if distance > 0 else 0.0

    def figures(self, skips: int) -> dict[str, Any]:
        """Fields of `CacheStats`. `skips` also counts those before a forced refresh."""
        distances = {str(step): distance for step, distance in self.distances.items()}
        return {"cached_steps": list(self.skipped), "residual_diffs": distances, "accumulated_cached_steps": skips}


@dataclass
class DecisionInputs:
    config: BasicCacheConfig
    decisions: Decisions
    reference: torch.Tensor | None
    shared_distance: float | None = None  # the main branch's distance, where this one is to use it


_inputs: ContextVar[DecisionInputs] = ContextVar("cache_dit_decision")
_REPLACEABLE = ("can_cache", "similarity", "add_residual_diff")


class CachedContextManager:
    """Makes the decisions, and holds no state. Servers replace `can_cache` and `similarity` to keep ranks in sync."""

    def __init__(self, name: str | None = None, persistent_context: bool = False) -> None:
        """The arguments are cache-dit's. A subclass that defines a method which we never call is refused here."""
        subclasses = [cls for cls in type(self).__mro__ if CachedContextManager in cls.__mro__[1:]]
        methods = {name for cls in subclasses for name, value in vars(cls).items() if callable(value)}
        if unused := sorted(name for name in methods if name[0] != "_" and name not in _REPLACEABLE):
            raise TypeError(
                f"{type(self).__name__} defines {', '.join(unused)}, which would never be called;"
                f" only {', '.join(_REPLACEABLE)} can be replaced"
            )

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()  # without the process groups that servers attach to it

    def decide(self, inputs: DecisionInputs, probe: torch.Tensor, parallelized: bool, threshold: float | None) -> bool:
        token = _inputs.set(inputs)
        try:
            return bool(self.can_cache(probe, parallelized=parallelized, threshold=threshold, prefix="Fn"))
        finally:
            _inputs.reset(token)

    def can_cache(
        self,
        states_tensor: torch.Tensor,
        parallelized: bool = False,
        threshold: float | None = None,
        prefix: str = "Fn",
    ) -> bool:
        inputs = _inputs.get()
        config, decisions, step = inputs.config, inputs.decisions, inputs.decisions.step
        mask, warmup = config.steps_computation_mask, config.max_warmup_steps
        if mask is not None:
            warmup = min(warmup, len(list(itertools.takewhile(bool, mask))))
        if (step < warmup and step % config.warmup_interval == 0) or (mask and step < len(mask) and mask[step]):
            return False
        if mask is not None and config.steps_computation_policy == "static":
            return True
        if (
            0 <= config.max_cached_steps <= len(decisions.skipped)
            or 0 <= config.max_continuous_cached_steps <= decisions.streak
        ):
            return False
        if 0 < (config.max_accumulated_residual_diff_threshold or 0) <= decisions.accumulated:
            return False
        threshold = config.residual_diff_threshold if threshold is None else threshold
        if threshold <= 0 or inputs.reference is None:
            return False
        shared = inputs.shared_distance  # read here, because servers replace `similarity`
        if shared is not None and threshold < 1 and inputs.reference.shape == states_tensor.shape:
            self.add_residual_diff(shared)
            return shared < threshold
        return self.similarity(
            inputs.reference, states_tensor, threshold=threshold, parallelized=parallelized, prefix=prefix
        )

    def similarity(
        self, t1: torch.Tensor, t2: torch.Tensor, *, threshold: float, parallelized: bool = False, prefix: str = "Fn"
    ) -> bool:
        """Whether `t2` is within `threshold` of the reference `t1`. Records -1 for no test, -2 for another shape."""
        if t1.shape != t2.shape:
            self.add_residual_diff(-2.0)
            return False
        if threshold >= 1:
            self.add_residual_diff(-1.0)
            return True
        distance = _distance(t1, t2, parallelized)
        self.add_residual_diff(distance)
        return distance < threshold

    def add_residual_diff(self, diff: float | torch.Tensor) -> None:
        if inputs := _inputs.get(None):
            inputs.decisions.record(float(diff))

    def get_important_condition_threshold(self) -> float:
        return 0.0


def _distance(reference: torch.Tensor, probe: torch.Tensor, parallelized: bool) -> float:
    """mean|reference - probe| / mean|reference|. Reading it is the one host sync that a threshold needs."""
    change, size = (reference - probe).abs_(), reference.abs()
    by_caller = parallelized and not ranks.is_sharded() and torch.distributed.is_initialized()
    if not ranks.is_sharded() and not by_caller:
        return (change.mean() / size.mean()).item()
    sums = torch.stack([change.sum(dtype=torch.float32), size.sum(dtype=torch.float32)])  # shards can be uneven
    if by_caller:  # it has not told us its group
        torch.distributed.all_reduce(sums)
    sums = ranks.all_reduce_sum(sums)
    return (sums[0] / sums[1]).item()
