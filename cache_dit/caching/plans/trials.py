"""Calibration's measurements: record the uncached runs, then score cached ones against them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cache_dit.caching.plans.plan import DIGITS, Plan
from cache_dit.caching.runtime import session
from cache_dit.caching.steps.dial import Dial, Subject
from cache_dit.caching.steps.forecaster import Forecaster, split_variance
from cache_dit.caching.steps.policy import StepCache
from cache_dit.caching.steps.prior import ErrorTracker, dots, solve
from cache_dit.caching.steps.schedule import Warn
from cache_dit.caching.steps.solver import Array, Solver
from cache_dit.models.protocols import Scheduler, Target

Generate = Callable[[Any], object]
Equations = dict[int, tuple[Array, Array]]  # the normal equations of each stretch

_KEPT = 2**21  # numbers of one uncached loop that are kept; a random share of a large latent fits as well as all
TRUST = 0.2  # the prior's weight in a fit, against one run's
_UNSEEDED = "run must make the same generation each time; create its generator inside it, with a fixed seed"


class _Recording(Forecaster):
    """An uncached loop. It keeps some elements of each step's value, in their order, on the host."""

    def __init__(self, solver: Solver, size: int, subject: Subject) -> None:
        super().__init__(solver, frozenset(range(solver.steps)))
        self.size, self.subject = size, subject
        self.values: list[Array] = []

    def observe(self, step: int, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        value = self._value(step, split_variance(output, sample)[0], sample)
        if not step:
            count = min(value.numel(), _KEPT // self.solver.steps)
            chosen = np.random.default_rng(0).choice(value.numel(), count, replace=False)
            self.shape, self._chosen = value.shape, torch.from_numpy(np.sort(chosen)).to(value.device)
        self.values.append(self.thin(value))
        return output

    def thin(self, value: torch.Tensor) -> Array:
        return value.detach().flatten()[self._chosen].cpu().double().numpy()


class _Rollout(Forecaster):
    """A cached loop beside its recording. It uses `given` weights, or else the dial's, or with `pool` fits its own."""

    def __init__(self, exact: _Recording, given: Plan, pool: Equations | None) -> None:
        super().__init__(exact.solver, frozenset(given.computed))
        self.exact, self.pool = exact, pool
        self.used = dict(zip(given.computed, given.weights, strict=True))
        self.tracker, self.answered = ErrorTracker(exact.solver, np.stack(exact.values)), 0

    def forecast(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        return self._track(step, super().forecast(step, sample), sample)

    def observe(self, step: int, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        if not step:
            value, first = self._value(step, split_variance(output, sample)[0], sample), self.exact.values[0]
            if value.shape != self.exact.shape or np.std(self.exact.thin(value) - first) > 0.02 * np.std(first):
                raise ValueError(_UNSEEDED)
        return self._track(step, super().observe(step, output, sample), sample)

    def _track(self, step: int, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        self.tracker.record(step, self.exact.thin(self._value(step, split_variance(output, sample)[0], sample))[None])
        self.answered += 1
        return output

    def _weights(self, step: int, end: int) -> Array:
        if not self._follows(tuple(self.used), step, end):
            return super()._weights(step, end)
        if self.pool is not None:
            assert self._prior is not None
            values = np.stack([self.exact.thin(value) for value in self._known.values()])
            gram, moments = self.pool.get(step) or [TRUST * part.mean(0) for part in self._prior.equations(step, end)]
            targets, size = self.tracker.targets(step, end), values.shape[1]
            self.pool[step] = gram + dots(values, values) / size, moments + dots(values, targets) / size
            self.used[step] = solve(*self.pool[step]).round(DIGITS).tolist()
        return np.array([self.used[step]]) if self.used[step] else super()._weights(step, end)

    def advice(self) -> None:
        """Give no warning: calibration tries poor schedules on purpose."""

    def errors_by_half(self) -> list[float]:
        """The final latent's squared error in each half of the batch, or of the one sample."""
        if self.answered < self.solver.steps:  # some steps went past us, as when the guidance changes at each
            return [np.nan] * 2
        widths = self.solver.response[-1] if self.solver.response.any() else np.diff(self.solver.sigmas)
        return [float(np.mean(half**2)) for half in np.array_split(widths @ self.tracker.missed, 2)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrialSource(Dial):
    """A `Source` that gives each loop the forecaster that `make` returns."""

    make: Callable[[Solver, int, Subject], Forecaster]

    def forecaster(self, solver: Solver, size: int, subject: Subject, warn_once: Warn) -> Forecaster:
        return self.make(solver, size, subject)


class Trials:
    """Runs `runs` once without a cache, and then under any plan. Each time it calls `tick`."""

    def __init__(
        self, pipe: Target, runs: Sequence[Generate], tick: Callable[[], object], scheduler: Scheduler | None = None
    ) -> None:
        self._pipe, self._runs, self._tick, self._scheduler = pipe, runs, tick, scheduler
        self._recordings: list[_Recording] = []
        for count, run in enumerate(runs):
            self._generate(run, self._record)
            if len(self._recordings) <= count:
                raise ValueError("run must call the pipeline or model that it is given, and step its scheduler")
        if any(len(loop.values) < loop.solver.steps for loop in self._recordings):
            raise ValueError("run stopped before the last step, or its pipeline cannot be cached by whole steps")
        if not all(np.isfinite(loop.values).all() for loop in self._recordings):
            raise ValueError("run's uncached generation is not finite")
        first = self._recordings[0]
        self.solver, self.size, self.subject = first.solver, first.size, first.subject
        self.subjects = [loop.subject for loop in self._recordings]

    def score(self, given: Plan, fit: bool) -> tuple[Plan, Array]:
        """The plan with the weights that were used, fitted anew if `fit`, and its errors in dB, two for each loop."""
        pool: Equations | None = {} if fit else None  # each loop adds its equations, so the last fits them all
        recordings, rollouts = iter(self._recordings), []

        def roll_out(solver: Solver, size: int, subject: Subject) -> Forecaster:
            exact = next(recordings, None)
            if exact is None or exact.subject != subject:
                raise ValueError(_UNSEEDED)
            rollouts.append(_Rollout(exact, given, pool))
            return rollouts[-1]

        for run in self._runs:
            self._generate(run, roll_out)
        errors = np.array([error for rollout in rollouts for error in rollout.errors_by_half()])
        return dataclasses.replace(given, weights=tuple(rollouts[-1].used.values())), 10 * np.log10(errors + 1e-20)

    def _record(self, solver: Solver, size: int, subject: Subject) -> Forecaster:
        self._recordings.append(_Recording(solver, size, subject))
        return self._recordings[-1]

    def _generate(self, run: Generate, make: Callable[[Solver, int, Subject], Forecaster]) -> None:
        with session.temporarily(self._pipe, StepCache(_TrialSource(make=make)), self._scheduler), torch.no_grad():
            run(self._pipe)
        self._tick()
