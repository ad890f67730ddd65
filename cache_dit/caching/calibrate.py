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

MOST_TRIALS = 4  # for each unit of `cost`: a trial also pays for the text encoders and the VAE
MARGIN = [0.0, 0.3]  # dB by which the average must improve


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
        computed = sorted(schedule.spread(trials.sampler.levels, count))
        dial = Plan(float(speedup), computed=tuple(computed), weights=((),) * count, **trials.subject)
        if reason := next(filter(None, map(dial.misfit, trials.subjects)), None):
            raise ValueError(f"one plan cannot serve every loop of run: {reason}")
        if count == steps:
            return dial
        allowed = int(min((cost - 1) * steps / count, cost * MOST_TRIALS))
        progress.total = len(runs) * (1 + allowed)
        dial, to_beat = trials.score(dial, fit=False)
        best, errors = trials.score(_search(trials, dial, allowed - 2), fit=False)
        progress.total = progress.n  # the search can end early
    gain = float(np.mean(to_beat - errors))
    logger.info("On its own runs the fitted plan is %.1f dB closer than the dial.", gain)
    return best if _better(errors, to_beat) else dial


def _better(errors: Array, than: Array) -> bool:
    """Samples differ far more than schedules do, so a gain counts only if three in four of them agree on it."""
    return bool(np.mean(than - errors) > MARGIN[1] and np.mean(errors < than + MARGIN[0]) >= 0.75)


def _search(trials: Trials, start: Plan, allowed: int) -> Plan:
    """Hill-climb the schedule, and fit the weights of each one tried."""
    best, errors = trials.score(start, fit=True)
    tried = {best.computed}
    while len(tried) < allowed:
        before = best
        for move in range(_moves(best)):
            for sign in (1, -1):
                while len(tried) < allowed and (computed := _moved(best, move, sign)) not in tried:
                    tried.add(computed)
                    plan, found = trials.score(_with(best, computed), fit=True)
                    if not _better(found, errors):
                        break
                    best, errors = plan, found
        if best is before:
            break
    return best


def _with(plan: Plan, computed: tuple[int, ...]) -> Plan:
    return dataclasses.replace(plan, computed=computed, weights=((),) * len(computed))


def _moves(plan: Plan) -> int:
    return len(_tents(len(plan.computed)))


def _tents(count: int) -> list[Array]:
    """Ways to shift the computed steps, broad ones first: each moves one step most, and its neighbours with it."""
    ranks, tents, reach = np.arange(count), [], count / 2
    while reach > 0.7:
        centres = np.unique(np.linspace(count - 1, 0, round(count / reach) + 1).round())[::-1]
        tents += [np.maximum(0, 1 - abs(ranks - centre) / reach) for centre in centres if centre]
        reach /= 2
    return tents


def _moved(plan: Plan, move: int, sign: int) -> tuple[int, ...]:
    count, computed = len(plan.computed), np.array(plan.computed)
    stride = max(1, 0.4 * plan.steps / count)
    ranks = np.arange(count)
    skipped = (computed + sign * stride * _tents(count)[move] * (ranks > 0)).round() - ranks  # before each; it rises
    return tuple((np.maximum.accumulate(skipped.clip(0, plan.steps - count)) + ranks).astype(int).tolist())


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
