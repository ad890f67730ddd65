"""Fit a plan to one pipeline."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from cache_dit import checks
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.trials import Generate, Trials
from cache_dit.caching.runtime import session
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

    The model does at most `cost` times the work of those generations uncached. The pipeline is left as it was.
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
        steps = trials.solver.steps
        count = schedule.budget(steps, speedup, Notes().warn_once)
        schedules = _schedules(trials.solver, count, trials.size)[:MOST_TRIALS]
        plans = [Plan(float(speedup), computed=c, weights=((),) * count, **trials.subject) for c in schedules]
        if reason := next(filter(None, map(plans[0].mismatch, trials.subjects)), None):
            raise ValueError(f"one plan cannot serve every loop of run: {reason}")
        if count == steps:
            return plans[0]
        allowed = int(min((cost - 1) * steps / count, MOST_TRIALS))
        finalists = min(FINALISTS, allowed // 3, len(plans))
        rerun = len(trials.subjects) > 1  # weights that were fitted loop by loop need a run of their own
        plans = plans[: allowed - finalists * (1 + rerun)]
        progress.total = len(runs) * (1 + len(plans) + finalists * (1 + rerun))
        scored = [trials.score(plan, fit=False) for plan in plans]
        dial, to_beat = scored[0]
        for plan, _ in sorted(scored, key=lambda entry: entry[1].mean())[:finalists]:
            fitted = trials.score(plan, fit=True)
            scored.append(trials.score(fitted[0], fit=False) if rerun else fitted)
    agreed = [(plan, errors) for plan, errors in scored if _beats(errors, to_beat)]
    best, errors = min(agreed, key=lambda entry: entry[1].mean(), default=(dial, to_beat))
    logger.info("On its own runs the plan is %.1f dB closer than the dial.", np.mean(to_beat - errors))
    return best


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
