"""Several plans, of which each loop gets the one that fits it."""

from dataclasses import dataclass

from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.steps.dial import Dial, Source, Subject
from cache_dit.caching.steps.forecaster import Forecaster
from cache_dit.caching.steps.schedule import Warn
from cache_dit.caching.steps.solver import Solver


@dataclass(frozen=True)
class Plans:
    """A `Source` that takes the first plan that fits, or else the dial at the first plan's speed-up."""

    plans: tuple[Plan, ...]

    @property
    def speedup(self) -> float:
        return self.plans[0].speedup

    def budget(self, steps: int, warn_once: Warn) -> int:
        return self.plans[0].budget(steps, warn_once)

    def forecaster(self, solver: Solver, size: int, subject: Subject, warn_once: Warn) -> Forecaster:
        source: Source | None = next((plan for plan in self.plans if not plan.misfit(subject)), None)
        if source is None:
            warn_once(f"None of the {len(self.plans)} plans fits a call. Such calls use speedup={self.speedup:g}.")
        return (source or Dial(self.speedup)).forecaster(solver, size, subject, warn_once)


def source_of(config: object) -> Source | None:
    """What a `cache_config` stands for, if it is the dial, a plan or a list of plans."""
    if not isinstance(config, list | tuple):
        return config if isinstance(config, Dial | Plan) else None
    if not config:
        raise ValueError("cache_config must hold at least one plan; got an empty list")
    if wrong := [item for item in config if not isinstance(item, Plan)]:
        raise TypeError(f"a list in cache_config must hold plans, as Plan.load gives; got {wrong[0]!r:.80}")
    return Plans(tuple(config)) if config[1:] else config[0]
