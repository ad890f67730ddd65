"""Fit a plan to one pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

from cache_dit import checks, pipelines, session
from cache_dit.caching.plan import Plan
from cache_dit.caching.steps import StepCache
from cache_dit.caching.trajectory import Dial

Generate = Callable[[Any], object]


def calibrate(pipe: Any, run: Generate | Sequence[Generate], speedup: float = 4) -> Plan:
    """Find the plan that keeps `run(pipe)`, one seeded generation or a list of them, closest to its uncached result."""
    checks.number("speedup", speedup, 1)
    with session.temporarily(pipe, StepCache(Dial(speedup))):
        (run if callable(run) else run[0])(pipe)
        stats = session.latest(pipe)[0]
    model = type(next(iter(pipelines.denoisers(pipe).values()))).__name__
    return Plan(speedup, model, type(pipe.scheduler).__name__, stats.steps, tuple(stats.computed_steps))
