"""Which steps run the model: plain data, made before the loop. `docs/method.md` gives the equations."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cache_dit.caching.steps.solver import LARGEST_SIDE, Array, Solver, log_snr, side
from cache_dit.logger import Warn

FEW_STEPS = 8  # distilled models run this many or fewer
FULL_SAVING = 20  # the default halves the work from here up
FEWEST_COMPUTED = 4  # below this there is too little to forecast from


@dataclass(frozen=True)
class Spacing:
    """Where computed steps crowd. The dial uses these values, and `calibrate` tries others."""

    early: float = 11.0  # the margins of the log SNR, times the budget: a smaller one crowds that end, ...
    late: float = 1.25  # ... which a small budget cannot afford
    by_index: float = 1.4  # how much the step number counts beside the log SNR, before the latent's size lowers it
    first: float = 1.0  # the first gap against the others
    last: float = 1.2  # the last gap, likewise
    warm_up: float = 12.0  # at this budget, the first steps of a full-size latent count double


DEFAULT = Spacing()


def spacing_for(solver: Solver) -> Spacing:
    """The dial's spacing. Clipping acts most at the start and defeats repayment, so there the first gap is short."""
    return Spacing(first=0.25) if solver.clips else DEFAULT


def budget(steps: int, speedup: float | None, warn_once: Warn, least: int | None = None, why: str = "") -> int:
    """How many of `steps` run the model. Where the user's `least` decides that, there is nothing to warn of.

    `why` tells the user why a short loop has none to spare, if we know what kind of loop it is.
    """
    if speedup is not None:
        count = math.floor(steps / speedup + 1e-9)
    elif steps >= FULL_SAVING:
        count = steps // 2
    else:
        count = min(round(np.interp(steps, (FEW_STEPS, FULL_SAVING), (FEW_STEPS, FULL_SAVING / 2))), steps)
    if least is not None and least >= count:
        return min(least, steps)
    if speedup is None and count == steps:
        why = why or "there are too few to forecast from"
        warn_once("few_steps", f"Nothing is skipped at {FEW_STEPS} steps or fewer: {why}. Pass speedup= to skip some.")
    elif steps == 1 and not count:
        warn_once("few_steps", "A loop of one step has none to skip. Pass min_computed_steps=1 to accept that.")
    elif count < min(FEWEST_COMPUTED, steps):
        slower = speedup_for(steps, FEWEST_COMPUTED) + " or less" * (steps > FEWEST_COMPUTED)
        outcome = f"computes only {count} of {steps}" if count else f"cannot be reached, and computes 1 of {steps}"
        warn_once(
            "too_few_computed",
            f"speedup={speedup:g} {outcome} steps, too few for a faithful picture."
            f" Use {slower} for such loops, or pass min_computed_steps={FEWEST_COMPUTED}.",
        )
    return max(count, 1)


def speedup_for(steps: int, count: int) -> str:
    """The setting that computes at least `count` of `steps`, as a user would type it."""
    return f"speedup={max(10 * steps // count / 10, 1):g}"


def get_schedule(sigmas: Array, count: int, size: int, spacing: Spacing = DEFAULT) -> frozenset[int]:
    """`count` of the steps that lead from each of `sigmas` to the next, for a latent of `size` numbers a sample."""
    steps = len(sigmas) - 1
    moving = int(np.flatnonzero(np.diff(sigmas)).max(initial=0)) + 1  # some loops end with a step of no width
    widths = abs(np.diff(log_snr(sigmas, spacing.early / count / side(size), spacing.late / count)))
    by_index = spacing.by_index / side(size) ** 0.4
    widths = (1 - by_index) * widths / (widths.sum() or 1) + by_index / steps
    # Errors made while the composition settles grow the most, so a larger budget goes there first.
    widths *= 1 + (min(count / spacing.warm_up, 2)) ** 2 * side(size) / LARGEST_SIDE * sigmas[1:] ** 10
    times = np.append(0, np.cumsum(widths))
    return frozenset(spread(times, range(steps), count, moving, spacing.first, spacing.last))


def spread(times: Array, steps: range, count: int, stop: int, first: float = 1, last: float = 1) -> list[int]:
    """`count` of `steps`, from the first on and before `stop`. Their `times` are even, but for the outer two gaps."""
    chosen = [steps.start]
    for left in range(count - 1, 0, -1):
        now, gap = times[chosen[-1]], first if len(chosen) == 1 else 1
        ideal = now + (times[steps.stop] - now) * gap / (gap + left - 1 + last)
        chosen.append(max(min(int(abs(times - ideal).argmin()), stop - left), chosen[-1] + 1))
    return chosen


def with_steps(computed: frozenset[int], steps: Iterable[int]) -> frozenset[int]:
    """A schedule that has these `steps` too. Each takes the place of the nearest other, but never of step 0."""
    fixed = {0, *steps}
    free = set(computed - fixed)
    for step in sorted(fixed - computed):
        free.discard(min(((abs(other - step), other) for other in free), default=(0, 0))[1])
    return frozenset(fixed | free)
