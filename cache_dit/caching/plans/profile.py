"""What a plan knows of a model at any speed, size and step count: how its outputs vary with the noise level."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cache_dit.caching.plans.bands import BANDS
from cache_dit.caching.plans.fields import Rows, frozen, is_list, is_table, require
from cache_dit.caching.steps.dial import DIGITS
from cache_dit.caching.steps.prior import dots
from cache_dit.caching.steps.solver import Array, Solver, log_snr

KINDS = ("velocity", "image", "output")
FEWEST_LEVELS, MOST_LEVELS, MOST_TERMS = 4, 40, 32  # the last two bound the size of a file


@dataclass(frozen=True, repr=False)
class Profile:
    """The second moments of uncached runs, as a factor: the dot product of two rows is the mean product, over all
    elements and samples, of what they stand for. No element's own value is left in that.

    A quantity has a table for each frequency band, or one for the whole latent, or none if the runs did not have it.
    A table has a row for each of `levels`.
    """

    kind: str  # what the solver's value was, by `kind_of`
    levels: tuple[float, ...]  # of noise, falling
    values: tuple[Rows, ...]
    latents: tuple[Rows, ...]
    guidance: tuple[Rows, ...]  # what guidance added to the value

    def __post_init__(self) -> None:
        require("the profile's kind", self.kind, f"one of {', '.join(KINDS)}", self.kind in KINDS)
        what = f"{FEWEST_LEVELS} to {MOST_LEVELS} falling numbers between 1 and 0"
        require("the profile's levels", self.levels, what, _are_levels(self.levels))
        bands, count, terms = _length(self.values, 0), len(self.levels), _length(self.values, 2)
        require("the profile's values", self.values, f"1 or {BANDS} tables", bands in (1, BANDS))
        for name in ("values", "latents", "guidance"):
            tables = getattr(self, name)
            valid = is_list(tables) and len(tables) in (0, bands) and 0 < terms <= MOST_TERMS
            what = f"{bands} tables of {count} equally long rows of finite numbers"
            require(f"the profile's {name}", tables, what, valid and all(is_table(t, count, terms) for t in tables))
        for name in ("levels", "values", "latents", "guidance"):
            object.__setattr__(self, name, frozen(getattr(self, name)))

    def __repr__(self) -> str:
        return f"Profile(kind={self.kind!r}, levels={reprlib.repr(self.levels)})"

    def __deepcopy__(self, memo: object) -> "Profile":
        return self  # it never changes

    @property
    def banded(self) -> bool:
        return len(self.values) > 1

    def at(self, levels: Array) -> Array:
        """[3 quantities, bands, levels, terms], at other noise levels. Beyond its own, the latent goes straight on."""
        values = np.array(self.values, dtype=float)
        tables = np.array([known or 0 * values for known in (self.values, self.latents, self.guidance)], dtype=float)
        nearest = levels.clip(self.levels[-1], self.levels[0])
        paths = _cubic(_time(np.array(self.levels)), _time(nearest)) @ tables
        if self.latents:
            paths[1] += (levels - nearest)[:, None] * paths[0]
        return paths

    def whole(self) -> "Profile":
        """The same, with its bands taken together."""
        levels = np.array(self.levels)
        return (self.banded and profile_of(self.kind, levels, _one_band(self.at(levels)))) or self

    def usual(self) -> "Profile":
        """The form to use unless trials speak for the other: under guidance, bands often lose."""
        return self.whole() if self.guidance else self


def kind_of(solver: Solver) -> str:
    """What is forecast for this solver. Knowledge of one kind says little of another."""
    return "image" if solver.stochastic else "velocity" if solver.response.any() else "output"


def profiled_steps(solver: Solver) -> list[int]:
    """The steps whose levels a profile of this loop has. Where a solver comes back to a level, the first counts."""
    levels = solver.sigmas[:-1].round(DIGITS)
    steps = np.flatnonzero(levels < np.minimum.accumulate(np.append(np.inf, levels[:-1])))
    return steps[np.linspace(0, len(steps) - 1, min(len(steps), MOST_LEVELS)).round().astype(int)].tolist()


def profile_of(kind: str, levels: Array, paths: Array) -> Profile | None:
    """The profile of the three quantities [3, bands, levels, any number of elements], unless they show nothing."""
    if len(levels) < FEWEST_LEVELS or not (np.isfinite(paths).all() and paths[0].any()):
        return None
    rows = paths.swapaxes(0, 1).reshape(paths.shape[1], 3 * len(levels), -1)
    powers, directions = np.linalg.eigh(dots(rows, rows) * len(levels) / np.square(paths[0]).sum())
    factors = (directions * np.sqrt(powers.clip(0))[:, None])[..., ::-1][..., :MOST_TERMS].round(DIGITS)
    by_quantity = factors.reshape(len(rows), 3, len(levels), -1).swapaxes(0, 1)
    tables = (table.tolist() if path.any() else () for table, path in zip(by_quantity, paths, strict=True))
    return Profile(kind, tuple(levels.round(DIGITS).tolist()), *tables)


def pooled(profiles: Sequence[Profile]) -> Profile | None:
    """One profile in which each of these counts alike, at the levels of the one that spans the most."""
    if len(profiles) < 2:
        return next(iter(profiles), None)
    widest = max(profiles, key=lambda profile: (profile.levels[0] - profile.levels[-1], len(profile.levels)))
    levels = np.array(widest.levels)
    paths = [profile.at(levels) for profile in profiles if profile.kind == widest.kind]
    if not all(profile.banded for profile in profiles):
        paths = [_one_band(path) for path in paths]
    return profile_of(widest.kind, levels, np.concatenate(paths, -1))


def _one_band(paths: Array) -> Array:
    """Bands are orthogonal, so their terms stand side by side."""
    return np.concatenate(paths.swapaxes(0, 1), -1)[:, None]


def _time(levels: Array) -> Array:
    return log_snr(levels, 0.02, 0.05)


def _cubic(nodes: Array, times: Array) -> Array:
    """[times, nodes]: Lagrange's weights on the four rising `nodes` around each time."""
    around = (np.searchsorted(nodes, times) - 2).clip(0, len(nodes) - 4)[:, None] + np.arange(4)
    weights = np.zeros((len(times), len(nodes)))
    for k in range(4):
        own, others = nodes[around[:, k, None]], nodes[np.delete(around, k, 1)]
        weights[np.arange(len(times)), around[:, k]] = ((times[:, None] - others) / (own - others)).prod(1)
    return weights


def _length(nested: object, depth: int) -> int:
    """Of the first list at that depth, or 0 if there is none."""
    if not (is_list(nested) and nested):
        return 0
    return _length(nested[0], depth - 1) if depth else len(nested)


def _are_levels(levels: object) -> bool:
    if not (is_list(levels) and FEWEST_LEVELS <= len(levels) <= MOST_LEVELS and is_table([levels], 1, len(levels))):
        return False
    return levels[0] <= 1 and levels[-1] >= 0 and bool((np.diff(levels) < -(0.1 ** (DIGITS + 1))).all())
