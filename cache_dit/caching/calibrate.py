"""Fit a plan to one pipeline."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from cache_dit import checks, pipelines
from cache_dit.caching import schedule
from cache_dit.caching.plan import Plan
from cache_dit.caching.samplers import Array
from cache_dit.caching.trials import Generate, Trials
from cache_dit.logger import Notes, init_logger

logger = init_logger(__name__)

GAIN = 0.3  # dB; less than this is chance
HEAD_START = 0.7  # dB for fitted weights over the dial's: on unseen prompts they do better than a few samples show
# What the search tries, most promising first. Moving single steps as well only fitted the samples at hand.
SPACINGS: dict[str, tuple[Any, ...]] = {
    "warm": (False,),
    "late": (0.015, 0.3, 0.07),
    "early": (0.3, 0.015, 0.07),
    "last": (0.4, 1.3),
    "by_index": (0.1, 0.8),
    "first": (1.1, 0.45),
}


def calibrate(pipe: Any, run: Generate | Sequence[Generate], speedup: float = 4, *, cost: float = 10) -> Plan:
    """Find the plan that keeps `run(pipe)`, one seeded generation or a list of them, closest to its uncached result.

    The model does at most `cost` times the work of those generations uncached. The pipeline is left as it was.
    """
    runs = list(run) if isinstance(run, Sequence) and not isinstance(run, str) else [run]
    if not pipelines.is_pipeline(pipe):
        raise TypeError(f"calibrate needs a pipeline, whose scheduler it follows; got a bare {type(pipe).__name__}")
    pipelines.denoisers(pipe)
    if not all(map(callable, runs)):
        raise TypeError(f"run must be a function of the pipeline, or a list of them; got {run!r:.80}")
    if not runs:
        raise ValueError("run must hold at least one function; got an empty list")
    checks.number("speedup", speedup, 1)
    checks.number("cost", cost, 4)

    with _quiet(pipe), tqdm(desc="Calibrating", unit="run", total=len(runs)) as progress:
        trials = Trials(pipe, runs, progress.update)
        steps = trials.sampler.steps
        count = schedule.budget(steps, speedup, Notes().say)
        dial = Plan(
            float(speedup), computed=_computed(trials, count, schedule.USUAL), weights=((),) * count, **trials.subject
        )
        if reason := next(filter(None, map(dial.misfit, trials.subjects)), None):
            raise ValueError(f"one plan cannot serve every loop of run: {reason}")
        if count == steps:
            return dial
        allowed = int(min((cost - 1) * steps / count, 4 + 2 * sum(map(len, SPACINGS.values()))))
        progress.total = len(runs) * (1 + allowed)
        dial, to_beat = trials.score(dial, fit=False)
        best, errors = trials.score(_search(trials, dial, to_beat, allowed - 2), fit=False)
        progress.total = progress.n  # the search often ends early
    gain = float(np.mean(to_beat - errors))
    logger.info("On its own runs the best plan found is %.1f dB closer than the dial.", gain)
    return best if gain > GAIN else dial


def _search(trials: Trials, best: Plan, errors: Array, allowed: int) -> Plan:
    """Choose between the dial's weights and fitted ones, then hill-climb the spacing, in `allowed` trials."""
    fitted, found = trials.score(best, fit=True)
    if fit := bool(np.mean(found - errors) < HEAD_START):
        best, errors = fitted, found
    spacing, tried = schedule.USUAL, {best.computed}
    for name, values in [*SPACINGS.items()] * 2:
        for value in values:
            other = dataclasses.replace(spacing, **{name: value})
            computed = _computed(trials, len(best.computed), other)
            if computed in tried or len(tried) >= allowed:
                continue
            tried.add(computed)
            plan, found = trials.score(dataclasses.replace(best, computed=computed, weights=((),) * len(computed)), fit)
            if np.mean(errors - found) > GAIN and np.mean(found < errors) >= 0.75:  # the samples must agree
                spacing, best, errors = other, plan, found
                break
    return best


def _computed(trials: Trials, count: int, spacing: schedule.Spacing) -> tuple[int, ...]:
    return tuple(sorted(schedule.spread(trials.sampler.levels, count, spacing)))


@contextmanager
def _quiet(pipe: Any) -> Iterator[None]:
    """One progress bar instead of the pipeline's dozens."""
    name = "_progress_bar_config"
    before = vars(pipe).get(name)
    vars(pipe)[name] = {"disable": True}
    try:
        yield
    finally:
        vars(pipe).pop(name, None)
        if before is not None:
            vars(pipe)[name] = before
