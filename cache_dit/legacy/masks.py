"""Masks of the steps that must be computed."""

import itertools
from collections.abc import Sequence

from cache_dit import checks

# Lengths of the runs of computed and of skippable steps: for 28 steps, then for 15.
_BINS = {
    "slow": (([8, 3, 3, 2, 1, 1], [1, 2, 2, 2, 3]), ([4, 2, 2, 2, 1], [1, 1, 1, 1])),
    "medium": (([6, 2, 2, 2, 2, 1], [1, 3, 3, 3, 3]), ([4, 2, 1, 1, 1], [1, 1, 2, 2])),
    "fast": (([6, 1, 1, 1, 1, 1], [1, 3, 4, 5, 4]), ([3, 1, 1, 1, 1], [1, 2, 2, 3])),
    "ultra": (([4, 1, 1, 1, 1], [2, 5, 6, 7]), ([2, 1, 1, 1, 1], [1, 2, 3, 3])),
}
_SHORT = {
    "slow": ("1101", "111001", "11111011", "111110111"),
    "medium": ("1101", "111001", "11110101", "111110101"),
    "fast": ("1101", "111001", "11101001", "111101001"),
    "ultra": ("1101", "111001", "11001001", "111001001"),
}


class _NoSuchMask(ValueError, AssertionError):
    """cache-dit asserts here, and its callers may catch that."""


def steps_mask(
    compute_bins: Sequence[int] | None = None,
    cache_bins: Sequence[int] | None = None,
    total_steps: int | None = None,
    mask_policy: str | None = "medium",
) -> list[int]:
    """1 for a step that must be computed, 0 for one that may be skipped.

    Give both lists of run lengths, which alternate, or else `total_steps` and a preset: slow, medium, fast or ultra.
    """
    if total_steps is not None:
        checks.number("total_steps", total_steps, 1, whole=True)
    if compute_bins is not None and cache_bins is not None:
        for length in (*compute_bins, *cache_bins):
            checks.number("each of compute_bins and cache_bins", length, 0, whole=True)
        mask = _expand(compute_bins, cache_bins)
        if len(mask) < (total_steps or 0):
            raise _NoSuchMask(f"the bins cover {len(mask)} steps, fewer than total_steps={total_steps}")
        return mask[:total_steps]
    checks.one_of("mask_policy", mask_policy, _BINS)
    if total_steps is None or not _has_preset(total_steps):
        raise _NoSuchMask(f"a preset needs total_steps of 4, 6, or 8 or more; got {total_steps}")
    return _preset(str(mask_policy), total_steps)


def refitted(mask: list[int], steps: int) -> list[int] | None:
    """The same preset for another number of steps, if `mask` is one."""
    if not (_has_preset(len(mask)) and _has_preset(steps)):
        return None
    return next((_preset(name, steps) for name in _BINS if _preset(name, len(mask)) == mask), None)


def _has_preset(steps: int) -> bool:
    return steps in (4, 6) or steps >= 8


def _preset(name: str, steps: int) -> list[int]:
    if steps < 10:
        return [int(digit) for digit in next(mask for mask in _SHORT[name] if len(mask) == steps)]
    table = _BINS[name][steps < 16]
    ones, zeros = bins = [list(lengths) for lengths in table]

    growth = [(side, i, max(1, int(table[side][i] * (steps / 28 * 0.5)))) for i in range(len(zeros)) for side in (0, 1)]
    for side, i, more in itertools.cycle([*growth, (0, -1, 1)]):
        if sum(ones + zeros) >= steps:
            break
        bins[side][i] += more
    for lengths in itertools.cycle([zeros, ones]):
        if sum(ones + zeros) == steps:
            break
        if lengths:
            lengths[-1:] = [lengths[-1] - 1] if lengths[-1] > 1 else []
    return [*_expand(ones, zeros)[:-1], 1]


def _expand(ones: Sequence[int], zeros: Sequence[int]) -> list[int]:
    return [entry for a, b in itertools.zip_longest(ones, zeros, fillvalue=0) for entry in [1] * a + [0] * b]
