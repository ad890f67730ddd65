"""Calibration's measurements: score cached runs against their uncached recordings, and fit weights to those."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cache_dit.caching.plans.forecaster import PlanForecaster
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.profile import pooled
from cache_dit.caching.plans.recording import Recording, forecast_by, recorded
from cache_dit.caching.steps.dial import DIGITS, PlanKey
from cache_dit.caching.steps.forecaster import Forecaster, split_variance
from cache_dit.caching.steps.prior import ErrorTracker, dots, solve
from cache_dit.caching.steps.solver import Array, Solver
from cache_dit.models.protocols import Scheduler, Target

Generate = Callable[[Any], object]
Equations = dict[tuple[int, int], tuple[Array, Array]]  # the normal equations of each stretch and number of features

TRUST = 0.2  # the prior's weight in a fit, against one run's
_UNSEEDED = "run must make the same generation each time; create its generator inside it, with a fixed seed"


class Trial(NamedTuple):
    plan: Plan
    errors: Array  # [loops, 2]: of the final latent, in dB, in each half of the batch or of the one sample


class _Rollout(PlanForecaster):
    """A cached loop beside its recording. It follows `plan`, but given a `pool` it fits its own weights."""

    def __init__(self, uncached: Recording, plan: Plan, pool: Equations | None) -> None:
        solver, profile = uncached.solver, plan.profile if plan.uses_profile else None
        super().__init__(solver, uncached.size, plan.computed, profile, lambda code, text: None, plan.weights)
        self.uncached, self.pool, self._planned_profile = uncached, pool, profile
        self.given: dict[int, Array] = {}

    @functools.cached_property
    def tracker(self) -> ErrorTracker:
        """Made late, because only the first step shows whether the profile, and so its bands, can be used."""
        return ErrorTracker(self.solver, self._by_band(np.stack(self.uncached.values, 1)))

    def forecast(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        return self._track(step, super().forecast(step, sample), sample)

    def observe(
        self, step: int, output: torch.Tensor, sample: torch.Tensor, branches: Iterable[torch.Tensor] = ()
    ) -> torch.Tensor:
        if not step:
            value, first = self._value(step, split_variance(output, sample)[0], sample), self.uncached.values[0]
            if value.shape != self.uncached.shape or np.std(self.uncached.thin(value) - first) > 0.02 * np.std(first):
                raise ValueError(_UNSEEDED)
        return self._track(step, super().observe(step, output, sample, branches), sample)

    def _track(self, step: int, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        self.given[step] = self._thin(self._value(step, split_variance(output, sample)[0], sample))
        self.tracker.record(step, self.given[step][:, None])
        return output

    def _thin(self, value: torch.Tensor) -> Array:
        return self._by_band(self.uncached.thin(value))

    def _by_band(self, parts: Array) -> Array:
        return parts if self._bands > 1 else parts.sum(0, keepdims=True)

    def _weights(self, step: int, end: int) -> Array:
        if self.pool is not None and self._as_planned(end) and self._profile is self._planned_profile:
            assert self._prior is not None
            features, targets = np.stack(list(map(self._thin, self._features())), 1), self.tracker.targets(step, end)
            sizes = np.square(self.tracker.truth).sum(-1).mean(-1)[:, None, None] + 1e-12  # unit variance, as the prior
            key = step, features.shape[1]
            gram, moments = self.pool.get(key) or [TRUST * part.mean(0) for part in self._prior.equations(step, end)]
            self.pool[key] = gram + dots(features, features) / sizes, moments + dots(features, targets) / sizes
            self.fitted[step] = np.hstack(list(solve(*self.pool[key]))).round(DIGITS).tolist()
        return super()._weights(step, end)

    def advice(self) -> None:
        """Give no warning: calibration tries poor schedules on purpose."""

    def errors_by_half(self) -> list[float]:
        """The final latent's squared error in each half of the batch, or of the one sample."""
        if len(self.given) < self.solver.steps:  # some steps went past us, as when the guidance changes at each
            return [np.nan] * 2
        widths = self.solver.response[-1] if self.solver.response.any() else np.diff(self.solver.sigmas)
        missed = widths @ (self.tracker.truth - np.stack(list(self.given.values()), 1)).sum(0)
        return [float(np.mean(half**2)) for half in np.array_split(missed, 2)]


class Trials:
    """Runs `runs` once without a cache, and then under any plan. Each time it calls `tick`."""

    def __init__(
        self, pipe: Target, runs: Sequence[Generate], tick: Callable[[], object], scheduler: Scheduler | None = None
    ) -> None:
        self._pipe, self._runs, self._tick, self._scheduler = pipe, runs, tick, scheduler
        self._recordings: list[Recording] = []
        for run in runs:
            with recorded(pipe, scheduler) as loops:
                self._generate(run)
            if not loops:
                raise ValueError("run must call the pipeline or model that it is given, and step its scheduler")
            self._recordings += loops
        if not all(loop.complete for loop in self._recordings):
            raise ValueError("run stopped before the last step, or its pipeline cannot be cached by whole steps")
        if not all(np.isfinite(loop.values).all() for loop in self._recordings):
            raise ValueError("run's uncached generation is not finite")
        self.solver, self.size = self._recordings[0].solver, self._recordings[0].size
        self.keys = [loop.key for loop in self._recordings]
        self.profile = pooled([profile for loop in self._recordings if (profile := loop.profile())])
        self.runs_to_fit = 1 + (len(self._recordings) > 1)  # weights that were fitted loop by loop need another

    def score(self, plan: Plan) -> Trial:
        return self._roll_out(plan, None)

    def fit(self, plan: Plan) -> Trial:
        """`plan` with weights of its own. Each loop adds its equations to a pool, so the last fits them all."""
        trial = self._roll_out(plan, {})
        return self.score(trial.plan) if self.runs_to_fit > 1 else trial

    def _roll_out(self, plan: Plan, pool: Equations | None) -> Trial:
        recordings, rollouts = iter(self._recordings), []

        def follow(solver: Solver, size: int, key: PlanKey) -> Forecaster:
            uncached = next(recordings, None)
            if uncached is None or uncached.key != key:
                raise ValueError(_UNSEEDED)
            rollouts.append(_Rollout(uncached, plan, pool))
            return rollouts[-1]

        for run in self._runs:
            with forecast_by(follow, self._pipe, self._scheduler):
                self._generate(run)
        errors = np.array([rollout.errors_by_half() for rollout in rollouts])
        return Trial(
            dataclasses.replace(plan, weights=tuple(rollouts[-1].fitted.get(step, ()) for step in plan.computed)),
            10 * np.log10(errors + 1e-20),
        )

    def _generate(self, run: Generate) -> None:
        with torch.no_grad():
            run(self._pipe)
        self._tick()
