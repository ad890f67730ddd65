"""Learn a model's profile, and fit a plan to one call of it."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from cache_dit import checks
from cache_dit.caching import session
from cache_dit.caching.plans.plan import MOST_STEPS, Plan
from cache_dit.caching.plans.recording import for_any_call
from cache_dit.caching.plans.sources import mismatch
from cache_dit.caching.plans.trials import Generate, Trial, Trials
from cache_dit.caching.steps import schedule
from cache_dit.caching.steps.solver import Array, Solver
from cache_dit.logger import Notes, init_logger
from cache_dit.models import internals, pipelines
from cache_dit.models.protocols import Scheduler, Target

logger = init_logger(__name__)

GAIN = 0.3  # dB; less than this is chance
FINALISTS = 4  # schedules that also get fitted weights
MOST_TRIALS = 36  # each also pays for the text encoders and the VAE
# The search stays among these smooth schedules. Moving single steps only fitted the samples at hand.
SPACINGS: dict[str, tuple[float, ...]] = {
    "early": (3, 11, 40),
    "late": (0.4, 1.25, 4),
    "by_index": (0.5, 1.4, 2.8),
    "warm_up": (7, 12, 40),
    "last": (0.6, 1.2, 1.7),
}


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
        steps, profile = trials.solver.steps, trials.profile and trials.profile.usual()
        if steps > MOST_STEPS and profile:
            return for_any_call(speedup, trials.keys[0], profile)
        count = schedule.budget(steps, speedup, Notes().warn_once)
        blank = {"weights": ((),) * count, "profile": profile, **trials.keys[0]}
        plans = [Plan(float(speedup), computed=c, **blank) for c in _schedules(trials.solver, count, trials.size)]
        if reason := next(filter(None, (mismatch(plans[0], key) for key in trials.keys)), None):
            raise ValueError(f"one plan cannot serve every loop of run: {reason}")
        if count == steps:
            return plans[0]
        allowed = int(min((cost - 1) * steps / count, MOST_TRIALS)) - 1  # one goes to the dial
        # Under guidance, samples differ too much for one set of weights: the prior's, chosen for each, do better.
        finalists = 0 if profile and profile.guidance else min(FINALISTS, allowed // 3, len(plans))
        if profile != trials.profile:
            plans.insert(1, replace(plans[0], profile=trials.profile))
        plans = plans[: allowed - finalists * trials.runs_to_fit]
        progress.total = len(runs) * (2 + len(plans) + finalists * trials.runs_to_fit)
        return _best(trials, plans, finalists)


def _best(trials: Trials, plans: list[Plan], finalists: int) -> Plan:
    """Of the dial, these plans, and the best few of them with fitted weights. The first has the dial's schedule."""
    dial = trials.score(replace(plans[0], uses_profile=False))
    scored = [trials.score(plan) for plan in plans]
    # A profile nearly always helps. Another schedule, or fitted weights, may only suit the samples at hand.
    closer = scored[0].errors.mean(1) < dial.errors.mean(1)
    usual = scored[0] if closer.mean() > 0.5 else dial
    scored += [trials.fit(trial.plan) for trial in sorted(scored, key=_mean_error)[:finalists]]
    best = min((trial for trial in scored if _beats(trial.errors, usual.errors)), key=_mean_error, default=usual)
    logger.info("On its own runs the plan is %.1f dB closer than the dial.", np.mean(dial.errors - best.errors))
    return best.plan


def _mean_error(trial: Trial) -> float:
    return float(trial.errors.mean())


def _beats(errors: Array, others: Array) -> bool:
    """Whether `errors` are lower on average and in three samples of four: samples differ far more than schedules."""
    return bool(np.mean(others - errors) > GAIN and np.mean(errors < others) >= 0.75)


def _schedules(solver: Solver, count: int, size: int) -> list[tuple[int, ...]]:
    """The dial's schedule, and then the other spacings' in a shuffled but fixed order."""
    choices = list(itertools.product(*SPACINGS.values()))
    random.Random(0).shuffle(choices)
    dial = schedule.spacing_for(solver)
    spacings = (dial, *(replace(dial, **dict(zip(SPACINGS, values, strict=True))) for values in choices))
    return list(dict.fromkeys(tuple(sorted(schedule.get_schedule(solver.sigmas, count, size, s))) for s in spacings))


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
