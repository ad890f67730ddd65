"""Which steps run the model: plain data, made before the loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Say = Callable[[str], None]

FEW_STEPS = 8  # distilled models run this many or fewer
FULL_SAVING = 20  # the default halves the work from here up
WARM_FROM = 12  # a budget this large starts with three steps in a row: full-size models are most sensitive there


@dataclass(frozen=True)
class Spacing:
    """Where computed steps crowd. The dial uses these values, and `calibrate` tries others."""

    early: float = 0.07  # the clock is the log of noise over signal, with `early` added to the signal ...
    late: float = 0.07  # ... and `late` to the noise; a smaller one crowds that end
    by_index: float = 0.45  # the share of the clock that counts steps instead, as the scheduler's author spaced them
    first: float = 0.75  # the first gap against the others: it has no slope to go by
    last: float = 0.85  # the last gap, whose error is never repaid
    warm: bool = True  # whether to keep to `WARM_FROM`


USUAL = Spacing()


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


def clock(levels: np.ndarray, spacing: Spacing = USUAL) -> np.ndarray:
    """A time in which a model's output turns at a steady rate. It runs fast near pure noise and near the picture."""
    return np.log((levels + spacing.late) / (1 - levels + spacing.early))


def spread(levels: np.ndarray, count: int, spacing: Spacing = USUAL) -> frozenset[int]:
    """`count` of the steps that lead from each of `levels` to the next, evenly on the clock."""
    steps = len(levels) - 1
    moving = int(np.flatnonzero(np.diff(levels)).max(initial=0)) + 1  # some loops end with a step of no width
    ticks = abs(np.diff(clock(levels, spacing)))
    times = np.append(0, np.cumsum((1 - spacing.by_index) * ticks / (ticks.sum() or 1) + spacing.by_index / steps))
    chosen = [0, 1, 2] if spacing.warm and count >= WARM_FROM else [0]
    for left in range(count - len(chosen), 0, -1):
        now, gap = times[chosen[-1]], spacing.first if len(chosen) == 1 else 1
        ideal = now + (times[-1] - now) * gap / (gap + left - 1 + spacing.last)
        chosen.append(max(min(int(abs(times - ideal).argmin()), moving - left), chosen[-1] + 1))
    return frozenset(chosen)
