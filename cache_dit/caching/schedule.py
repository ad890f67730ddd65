"""Which steps run the model: plain data, made before the loop."""

import math
from collections.abc import Callable

Say = Callable[[str], None]

FEW_STEPS = 8  # distilled models run this many or fewer
FULL_SAVING = 20  # the default halves the work from here up


def budget(steps: int, speedup: float | None, say: Say) -> int:
    """How many of `steps` run the model."""
    if speedup is None:
        if steps <= FEW_STEPS:
            say(
                f"nothing is skipped at {FEW_STEPS} steps or fewer, as distilled models have no slack; this run has {steps}"
            )
            return steps
        if steps >= FULL_SAVING:
            return steps // 2
        return FEW_STEPS + (steps - FEW_STEPS) * (FULL_SAVING // 2 - FEW_STEPS) // (FULL_SAVING - FEW_STEPS)
    count = math.floor(steps / speedup + 1e-9)
    if count < 1:
        say(f"speedup={speedup:g} cannot be reached in {steps} steps; the first step still runs, for {steps}x")
    return max(count, 1)


def spread(steps: int, count: int) -> frozenset[int]:
    """`count` of `steps`, crowded at both ends."""
    chosen = [0]
    for k in range(1, count):
        ideal = round((steps - 1) * (1 - math.cos(math.pi * k / (count - 1))) / 2)
        ideal = k if k < 3 and count >= 12 else ideal
        chosen.append(min(max(ideal, chosen[-1] + 1), steps - count + k))
    return frozenset(chosen)
