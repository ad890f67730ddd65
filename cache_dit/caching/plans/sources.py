"""Turn the settings `cache_config`, `speedup` and `min_computed_steps` into the `Source` of each loop's forecaster."""

from dataclasses import dataclass, replace

import numpy as np

from cache_dit import checks
from cache_dit.caching.plans.forecaster import PlanForecaster
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.steps.dial import Dial, PlanKey, Source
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

    @property
    def min_computed_steps(self) -> int | None:
        return self.dial.min_computed_steps

    def budget(self, steps: int, warn_once: Warn) -> int:
        reason = "it needs a scheduler, and this bare model was given no scheduler="
        return self._fall_back(reason, warn_once).budget(steps, warn_once)

    def forecaster(self, solver: Solver, size: int, key: PlanKey, warn_once: Warn) -> Forecaster:
        reasons = [mismatch(plan, key) or self._other_count(plan) for plan in self.plans]
        if None in reasons:
            plan = self.plans[reasons.index(None)]
            profile = plan.profile if plan.uses_profile else None
            return PlanForecaster(solver, size, plan.computed, profile, warn_once, plan.weights)
        for plan in self.plans:
            if plan.profile and not _other_model(plan, key):
                computed = self._dial_for(plan).forecaster(solver, size, key, warn_once).computed
                fine_enough = len(plan.profile.levels) >= len(computed)  # or it knows nothing of gaps this short
                return PlanForecaster(solver, size, sorted(computed), plan.profile if fine_enough else None, warn_once)
        return self._fall_back(str(reasons[0]), warn_once).forecaster(solver, size, key, warn_once)

    def _dial_for(self, plan: Plan) -> Dial:
        return replace(self.dial, speedup=self.dial.speedup or plan.speedup)

    def _other_count(self, plan: Plan) -> str | None:
        """A plan with no profile keeps its own steps, unless settings that were given with it ask for others."""
        count = len(plan.computed)
        if self.dial.speedup or plan.profile:
            wanted = self._dial_for(plan).budget(plan.steps, lambda code, text: None)
        else:
            wanted = max(count, min(self.dial.min_computed_steps or 0, plan.steps))
        return None if wanted == count else f"it computes {count} steps, and these settings ask for {wanted}"

    def _fall_back(self, reason: str, warn_once: Warn) -> Dial:
        if others := len(self.plans) - 1:
            text = f"None of the {others + 1} plans fits a call. Such calls use speedup={self.speedup:g}."
        else:
            text = f"The plan does not fit: {reason}. Using speedup={self.speedup:g} without it."
        warn_once("plan_mismatch", text)
        return self._dial_for(self.plans[0])


def mismatch(plan: Plan, key: PlanKey) -> str | None:
    """How a loop differs from the one that `plan` was fitted to, if it does. What `key` does not know, fits."""
    if reason := _other_model(plan, key):
        return reason
    if key["scheduler"] not in (plan.scheduler, None):
        return f"it is for a {plan.scheduler}, and this call has a {key['scheduler']}"
    if plan.steps != key["steps"]:
        return f"it is for {plan.steps} steps, and this call has {key['steps']} steps"
    if not np.allclose(plan.levels, key["levels"], rtol=0, atol=1e-4):
        return "it is for other noise levels (in some pipelines they depend on the picture's size)"
    if not np.allclose(plan.widths, key["widths"], rtol=1e-3, atol=1e-4):
        return "it is for other settings of the scheduler"
    return None


def _other_model(plan: Plan, key: PlanKey) -> str | None:
    if key["model"] not in (plan.model, None):
        return f"it is for a {plan.model}, and this call has a {key['model']}"
    for name, size in plan.sizes.items():
        if key["sizes"].get(name, size) != size:
            return f"it is for a model with {name}={size}, and this one has {key['sizes'][name]}"
    return None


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


def overridden(own: Source, config: object) -> Source | None:
    """What an override's `config` makes of `own`. The speed and `min_computed_steps` each stay unless it has one."""
    source = source_of(config)
    if isinstance(source, Dial) and source.speedup is None:
        return source_of(own, min_computed_steps=source.min_computed_steps)
    return source and source_of(source, min_computed_steps=source.min_computed_steps or own.min_computed_steps)


def _checked(config: Plan | list | tuple) -> tuple[Plan, ...]:
    plans = (config,) if isinstance(config, Plan) else tuple(config)
    if not plans:
        raise ValueError("cache_config must hold at least one plan; got an empty list")
    if wrong := [item for item in plans if not isinstance(item, Plan)]:
        raise TypeError(f"a list in cache_config must hold plans, as Plan.load gives; got {wrong[0]!r:.80}")
    return plans
