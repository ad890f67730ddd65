"""Turn the settings `cache_config`, `speedup` and `min_computed_steps` into the `Source` of each loop's forecaster."""

from dataclasses import dataclass, replace

from cache_dit import checks
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.steps.dial import Dial, Source, Subject
from cache_dit.caching.steps.forecaster import Forecaster
from cache_dit.caching.steps.solver import Solver
from cache_dit.logger import Warn


@dataclass(frozen=True)
class Plans:
    """A `Source` that gives each loop the plan that suits it best. Where `dial` has no speed-up, a plan has its own."""

    plans: tuple[Plan, ...]
    dial: Dial

    @property
    def speedup(self) -> float | None:
        return self._dial_for(self.plans[0]).speedup

    def budget(self, steps: int, warn_once: Warn) -> int:
        reason = "it needs a scheduler, and this bare model was given no scheduler="
        return self._fall_back(reason, warn_once).budget(steps, warn_once)

    def forecaster(self, solver: Solver, size: int, key: Subject, warn_once: Warn) -> Forecaster:
        reasons = [self._mismatch(plan, key) for plan in self.plans]
        if None in reasons:
            return self.plans[reasons.index(None)].forecaster(solver, warn_once)
        return self._fall_back(str(reasons[0]), warn_once).forecaster(solver, size, key, warn_once)

    def _dial_for(self, plan: Plan) -> Dial:
        return replace(self.dial, speedup=self.dial.speedup or plan.speedup)

    def _mismatch(self, plan: Plan, key: Subject) -> str | None:
        if reason := plan.mismatch(key):
            return reason
        count = self._dial_for(plan).budget(plan.steps, lambda code, text: None)
        if count != len(plan.computed):
            return f"it computes {len(plan.computed)} steps, and these settings ask for {count}"
        return None

    def _fall_back(self, reason: str, warn_once: Warn) -> Dial:
        if others := len(self.plans) - 1:
            text = f"None of the {others + 1} plans fits a call. Such calls use speedup={self.speedup:g}."
        else:
            text = f"The plan does not fit: {reason}. Using speedup={self.speedup:g} without it."
        warn_once("plan_mismatch", text)
        return self._dial_for(self.plans[0])


def source_of(
    cache_config: object, speedup: float | None = None, min_computed_steps: int | None = None
) -> Source | None:
    """The dial (for a `cache_config` of None), a plan or a list of plans, at that speed. None for any other config.

    `cache_config` may be an earlier result. The two other settings then replace its own, where they are given.
    """
    given: dict[str, float] = {}
    if speedup is not None:
        checks.number("speedup", speedup, 1)
        given["speedup"] = speedup
    if min_computed_steps is not None:
        checks.number("min_computed_steps", min_computed_steps, 1, whole=True)
        given["min_computed_steps"] = min_computed_steps
    config = Dial() if cache_config is None else cache_config
    if isinstance(config, Plan | list | tuple):
        config = Plans(_checked(config), Dial())
    if isinstance(config, Plans):
        return replace(config, dial=replace(config.dial, **given))  # type: ignore[arg-type]
    return replace(config, **given) if isinstance(config, Dial) else None  # type: ignore[arg-type]


def _checked(config: Plan | list | tuple) -> tuple[Plan, ...]:
    plans = (config,) if isinstance(config, Plan) else tuple(config)
    if not plans:
        raise ValueError("cache_config must hold at least one plan; got an empty list")
    if wrong := [item for item in plans if not isinstance(item, Plan)]:
        raise TypeError(f"a list in cache_config must hold plans, as Plan.load gives; got {wrong[0]!r:.80}")
    return plans
