"""Place the computed steps around the sigmas at which a sampler's model becomes another function."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cache_dit.caching.steps.schedule import spread
from cache_dit.caching.steps.solver import Array

WIDEST_GAP = 1.15  # in gaps of the schedule without changes: sooner than exceed it, more steps are computed


def changed_steps(sigmas: Array, changes_at: Sequence[float], tolerance: float) -> list[int]:
    """The steps that are on another side of some change than the step before.

    A step right on a change is on a side of its own. It may get either prompt, or in ComfyUI both.
    """
    above = sigmas[:, None] - np.array(changes_at)
    sides = np.sign(above) * (abs(above) > tolerance * sigmas[:, None])
    return (np.flatnonzero(np.diff(sides, axis=0).any(1)) + 1).tolist()


def respaced(computed: frozenset[int], changes: Sequence[int], steps: int) -> frozenset[int]:
    """A schedule like `computed` that has each change and its two neighbours.

    The one before repays the forecasts' error while it can be measured. The one after gives the new history a slope.
    """
    time = np.interp(np.arange(steps + 1), [*sorted(computed), steps], np.arange(len(computed) + 1))
    needed = {0, *(step + offset for step in changes for offset in (-1, 0, 1)), steps}
    counts = dict.fromkeys(pairwise(sorted(needed)), 1)  # of the computed steps from each needed one to the next
    while gaps := {(a, b): (time[b] - time[a]) / count for (a, b), count in counts.items() if count < b - a}:
        widest = max(gaps, key=gaps.__getitem__)
        if sum(counts.values()) >= len(computed) and gaps[widest] <= WIDEST_GAP:
            break
        counts[widest] += 1
    return frozenset(step for (a, b), count in counts.items() for step in spread(time, range(a, b), count, b))
