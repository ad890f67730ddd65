"""Learn a model's profile, and fit a plan to one call of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from cache_dit import checks
from cache_dit.caching import session
from cache_dit.caching.plans.plan import MOST_STEPS, Plan
from cache_dit.caching.plans.recording import for_any_call
from cache_dit.caching.plans.sources import mismatch
from cache_dit.caching.plans.trials import Generate, Trial, Trials
from cache_dit.caching.steps import schedule
from cache_dit.caching.steps.solver import Array
from cache_dit.logger import Notes, init_logger
from cache_dit.models import internals, pipelines
from cache_dit.models.protocols import Scheduler, Target

logger = init_logger(__name__)


class _Move(NamedTuple):
    """A way to shift part of a schedule. Places and shifts are shares of the computed steps."""

    places: tuple[float, ...]
    parts: tuple[float, ...]  # of the shift, that the steps at those places get
    shifts: tuple[float, ...]  # to try, the likeliest first
    margin: float  # dB that it must gain on one sample, since it might by chance


# Early errors grow by chance. Two schedules with the same first steps share that luck, so few samples can rank them.
_MOVES = (
    _Move(places=(1 / 3, 0.9), parts=(0, 1), shifts=(-0.05, 0.05, -0.1, -0.15), margin=1),
    _Move(places=(0, 0.1, 0.9), parts=(0, 1, 0), shifts=(0.05, -0.05, 0.1, -0.1), margin=2),
)
MOST_TRIALS = 4 + sum(len(move.shifts) for move in _MOVES)  # with the dial, the profile and two for a fit


def calibrate(
    pipe: Target, run: Generate | Sequence[Generate], speedup: float = 4, *, cost: float = 10,
    scheduler: Scheduler | None = None,
) -> Plan:  # fmt: skip
    """Find the plan that keeps `run(pipe)`, one seeded generation or a list of them, closest to its uncached result.

    The plan also serves the model's other calls, at any speed. The model does at most `cost` times the work
    of those generations uncached. The pipeline is left as it was.
    A bare model needs the `scheduler` that `run` steps, unless `enable_cache` has been given it.
    """
    runs = list(run) if isinstance(run, Sequence) and not isinstance(run, str) else [run]
    pipelines.denoisers(pipe)
    if scheduler is None and not pipelines.is_pipeline(pipe):
        scheduler = getattr(session.session_of(pipe), "scheduler", None)
        if scheduler is None:
            raise TypeError(f"calibrate needs a pipeline, or scheduler= with a bare {type(pipe).__name__}")
    if not all(map(callable, runs)):
        raise TypeError(f"run must be a function of the pipeline, or a list of them; got {run!r:.80}")
    if not runs:
        raise ValueError("run must hold at least one function; got an empty list")
    checks.number("speedup", speedup, 1)
    checks.number("cost", cost, 4)

    with _quiet(pipe), tqdm(desc="Calibrating", unit="run", total=len(runs)) as progress:
        trials = Trials(pipe, runs, progress.update, scheduler)
        solver, steps, profile = trials.solver, trials.solver.steps, trials.profile and trials.profile.usual()
        if steps > MOST_STEPS and profile:
            return for_any_call(speedup, trials.keys[0], profile)
        count = schedule.budget(steps, speedup, Notes().warn_once)
        computed = schedule.get_schedule(solver.sigmas, count, trials.size, schedule.spacing_for(solver))
        blank = {"weights": ((),) * count, "profile": profile, **trials.keys[0]}
        plan = Plan(float(speedup), computed=tuple(sorted(computed)), **blank)
        if reason := next(filter(None, (mismatch(plan, key) for key in trials.keys)), None):
            raise ValueError(f"one plan cannot serve every loop of run: {reason}")
        if count == steps:
            return plan
        allowed = int(min((cost - 1) * steps / count, MOST_TRIALS))
        progress.total = len(runs) * (1 + allowed)
        plan = _improved(plan, trials, allowed)
        progress.total = progress.n
        return plan


def _improved(plan: Plan, trials: Trials, allowed: int) -> Plan:
    """In `allowed` trials: move the steps of `plan`, then fit its weights. Keep the dial if that is no further off."""
    dial, best = trials.score(replace(plan, uses_profile=False)), trials.score(plan)
    # Under guidance, samples differ too much for one set of weights: the prior's, chosen for each, do better.
    fits = not (plan.profile and plan.profile.guidance) and allowed >= 2 + trials.runs_to_fit
    allowed -= 2 + fits * trials.runs_to_fit
    for move in _MOVES:
        schedules = _moved(best.plan, move)[:allowed]
        allowed -= len(schedules)
        tried = (trials.score(replace(plan, computed=computed)) for computed in schedules)
        best = _closest(best, *(trial for trial in tried if _beyond_chance(_gains(trial, best), move.margin)))
    if fits:  # any gain counts: the profile has seen these samples too, so they understate it
        best = _closest(best, trials.fit(best.plan))
    if np.mean([ours.mean() < dials.mean() for ours, dials in zip(best.errors, dial.errors, strict=True)]) <= 0.5:
        best = dial
    logger.info("On its own runs the plan is %.1f dB closer than the dial.", _gains(best, dial).mean())
    return best.plan


def _closest(*trials: Trial) -> Trial:
    return min(trials, key=lambda trial: np.concatenate(trial.errors).mean())


def _beyond_chance(gains: Array, margin: float) -> bool:
    """The more samples there are, the less their mean has to show."""
    return bool(gains.mean() > margin / len(gains) ** 0.5)


def _gains(trial: Trial, other: Trial) -> Array:
    return np.concatenate(other.errors) - np.concatenate(trial.errors)


def _moved(plan: Plan, move: _Move) -> list[tuple[int, ...]]:
    """The other schedules that `move` makes of the plan's."""
    count = len(plan.computed)
    ranks, schedules = np.arange(count), []
    for shift in move.shifts:
        shifted = ranks + count * shift * np.interp(ranks / count, move.places, move.parts)
        steps = np.interp(shifted, np.arange(count + 1), (*plan.computed, plan.steps)).round().astype(int)
        skipped = np.maximum.accumulate(steps - ranks).clip(max=plan.steps - count)  # so that no two steps coincide
        schedules.append(tuple((ranks + skipped).tolist()))
    return [computed for computed in dict.fromkeys(schedules) if computed != plan.computed]


@contextmanager
def _quiet(pipe: Target) -> Iterator[None]:
    """One progress bar instead of the pipeline's dozens."""
    name = internals.PROGRESS_BAR_CONFIG
    before = vars(pipe).get(name)
    vars(pipe)[name] = {"disable": True}
    try:
        yield
    finally:
        vars(pipe).pop(name, None)
        if before is not None:
            vars(pipe)[name] = before
