"""Which steps run the model: plain data, made before the loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Say = Callable[[str], None]

FEW_STEPS = 8  # distilled models run this many or fewer
FULL_SAVING = 20  # the default halves the work from here up
WARM_FROM = 12  # a budget this large starts with three steps in a row: full-size models are most sensitive there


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


@dataclass(frozen=True)
class Spacing:
    """Computed steps lie evenly on a clock that runs faster near both ends, where the output turns fastest."""

    early: float = 0.07  # the clock is log((level + late) / (1 - level + early)); smaller values crowd that end
    late: float = 0.3
    by_index: float = 0.5  # the share of the clock that counts steps instead, as the scheduler's author spaced them
    first: float = 0.85  # the first gap against the others: it has no slope to go by
    last: float = 0.55  # the stretch after the last computed step, whose error is never repaid

    def spread(self, levels: np.ndarray, count: int) -> frozenset[int]:
        """`count` of the steps that lead from each of `levels` to the next."""
        steps = len(levels) - 1
        moving = int(np.flatnonzero(np.diff(levels)).max(initial=0)) + 1  # some loops end with a step of no width
        ticks = abs(np.diff(np.log((levels + self.late) / (1 - levels + self.early))))
        ticks = (1 - self.by_index) * ticks / (ticks.sum() or 1) + self.by_index / steps
        clock = np.append(0, ticks.cumsum())
        chosen = [0, 1, 2] if count >= WARM_FROM else [0]
        for left in range(count - len(chosen), 0, -1):
            now, gap = clock[chosen[-1]], self.first if len(chosen) == 1 else 1
            ideal = int(abs(clock - now - (clock[-1] - now) * gap / (gap + left - 1 + self.last)).argmin())
            chosen.append(max(min(ideal, moving - left), chosen[-1] + 1))
        return frozenset(chosen)
