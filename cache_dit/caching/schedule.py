"""Which steps run the model: plain data, made before the loop."""

import math
from collections.abc import Callable

import numpy as np

Say = Callable[[str], None]

FEW_STEPS = 8  # distilled models run this many or fewer
FULL_SAVING = 20  # the default halves the work from here up
WARM_FROM = 12  # a budget this large starts with three steps in a row: full-size models are most sensitive there

MARGIN = 0.07  # the clock is the log of noise over signal; this much added to both keeps it finite
BY_INDEX = 0.45  # the share of the clock that counts steps instead, as the scheduler's author spaced them
FIRST_GAP = 0.75  # against the others; it has no slope to go by
LAST_GAP = 0.85  # its error is never repaid


def budget(steps: int, speedup: float | None, say: Say) -> int:
    """How many of `steps` run the model."""
    if speedup is None:
        if steps <= FEW_STEPS:
            say(f"Nothing is skipped at {FEW_STEPS} steps or fewer: distilled models have no slack.")
            return steps
        if steps >= FULL_SAVING:
            return steps // 2
        return FEW_STEPS + (steps - FEW_STEPS) * (FULL_SAVING // 2 - FEW_STEPS) // (FULL_SAVING - FEW_STEPS)
    count = math.floor(steps / speedup + 1e-9)
    if count < 1:
        say(f"speedup={speedup:g} cannot be reached in {steps} steps; the first step still runs, for {steps}x.")
    return max(count, 1)


def clock(levels: np.ndarray) -> np.ndarray:
    """A time in which a model's output turns at a steady rate. It runs fast near pure noise and near the picture."""
    return np.log((levels + MARGIN) / (1 - levels + MARGIN))


def spread(levels: np.ndarray, count: int) -> frozenset[int]:
    """`count` of the steps that lead from each of `levels` to the next, evenly on the clock."""
    steps = len(levels) - 1
    moving = int(np.flatnonzero(np.diff(levels)).max(initial=0)) + 1  # some loops end with a step of no width
    ticks = abs(np.diff(clock(levels)))
    times = np.append(0, np.cumsum((1 - BY_INDEX) * ticks / (ticks.sum() or 1) + BY_INDEX / steps))
    chosen = [0, 1, 2] if count >= WARM_FROM else [0]
    for left in range(count - len(chosen), 0, -1):
        now, gap = times[chosen[-1]], FIRST_GAP if len(chosen) == 1 else 1
        ideal = now + (times[-1] - now) * gap / (gap + left - 1 + LAST_GAP)
        chosen.append(max(min(int(abs(times - ideal).argmin()), moving - left), chosen[-1] + 1))
    return frozenset(chosen)
