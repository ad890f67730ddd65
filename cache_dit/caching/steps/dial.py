"""The dial: one number from which each loop gets its schedule and its forecaster."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch.nn import Module

from cache_dit.caching.steps.forecaster import Forecaster
from cache_dit.caching.steps.schedule import budget, get_schedule, spacing_for
from cache_dit.caching.steps.solver import Solver
from cache_dit.logger import Warn

DIGITS = 6  # of the numbers in a plan
_PURE_NOISE = 0.75  # a loop that starts below this noise level starts from a picture

PlanKey = Mapping[str, Any]  # a loop's model, scheduler and sigmas, as a plan records them


def plan_key(solver: Solver, model: Module | None = None, scheduler: object = None) -> PlanKey:
    """The fields of a plan that say what it was made for. A wrapper knows no model, and a sampler has no scheduler."""
    config = getattr(model, "config", None)
    return {
        "model": None if model is None else type(model).__name__,
        "scheduler": None if scheduler is None else type(scheduler).__name__,
        "steps": solver.steps,
        "sizes": {k: v for k, v in config.items() if type(v) is int} if isinstance(config, Mapping) else {},
        "levels": solver.sigmas.round(DIGITS).tolist(),
        "widths": solver.response[-1].round(DIGITS).tolist(),
    }


class Source(Protocol):
    """Where loops get their forecasters: the dial, or a plan. `size` counts the numbers in one sample's latent."""

    @property
    def speedup(self) -> float | None: ...

    @property
    def min_computed_steps(self) -> int | None: ...

    def budget(self, steps: int, warn_once: Warn) -> int:
        """How many steps are computed in a loop whose solver we cannot see."""

    def forecaster(self, solver: Solver, size: int, key: PlanKey, warn_once: Warn) -> Forecaster: ...


@dataclass(frozen=True)
class Dial:
    """A `Source` that needs no calibration; a `speedup` of None is the default saving."""

    speedup: float | None = None
    min_computed_steps: int | None = None

    def budget(self, steps: int, warn_once: Warn) -> int:
        return budget(steps, self.speedup, warn_once, self.min_computed_steps)

    def forecaster(self, solver: Solver, size: int, key: PlanKey, warn_once: Warn) -> Forecaster:
        img2img = solver.start > 0 or solver.sigmas[0] < _PURE_NOISE
        why = "a low `strength` leaves too few to forecast from" if img2img else "distilled models have no slack"
        count = budget(solver.steps, self.speedup, warn_once, self.min_computed_steps, why)
        return Forecaster(solver, _schedule(solver, count, size))


@functools.lru_cache(maxsize=32)
def _schedule(solver: Solver, count: int, size: int) -> frozenset[int]:
    return get_schedule(solver.sigmas, count, size, spacing_for(solver))
