"""Forecast with what a plan knows: its profile of the model as the prior, and on its own call its fitted weights."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from cache_dit.caching.forecast import weighted_sum
from cache_dit.caching.plans import bands
from cache_dit.caching.plans.fields import Rows
from cache_dit.caching.plans.profile import Profile, kind_of
from cache_dit.caching.steps import prior
from cache_dit.caching.steps.forecaster import Forecaster, Row, sample_size, split_variance
from cache_dit.caching.steps.prior import NOISE_TERMS, WINDOW, LinearModels, Prior
from cache_dit.caching.steps.solver import Array, Solver, side
from cache_dit.logger import Warn

GUIDANCE_WINDOW = 2  # computed steps whose guidance a forecast may read
MOST_EXTRAS = 1 + GUIDANCE_WINDOW  # features beside the values: the latent too

# A few samples never show all that a model does. So each linear model also moves as the dial's do, by this much ...
DOUBTS = ((0.15, 1.0), (3.0, 1.25), (2.0, 0.5))  # ... and with this smoothness
SOFT = 0.003  # a stiffness that only a loop without guidance has
EXTRA_JITTER = 0.01  # of the latent and the guidance


class PlanForecaster(Forecaster):
    """Gives every sample the `fitted` weights of each stretch of `computed`. The prior chooses the others.

    With a `profile`, forecasts also read the last computed step's latent, and the guidance in the last two values.
    If it has frequency bands, each gets its own weights: on the host, arrays have an axis of bands after the samples.
    """

    def __init__(
        self, solver: Solver, size: int, computed: Sequence[int], profile: Profile | None, warn_once: Warn,
        fitted: Sequence[Rows] = (),
    ) -> None:  # fmt: skip
        super().__init__(solver, frozenset(computed))
        self._warn_once, self.fitted = warn_once, dict(zip(computed, fitted, strict=False))
        ends = (*computed[1:], solver.steps)
        self._stretches = {(*computed[max(k + 1 - WINDOW, 0) : k + 1], end) for k, end in enumerate(ends)}
        self._profile, self._side = profile if profile and profile.kind == kind_of(solver) else None, side(size)

    @property
    def _bands(self) -> int:
        return len(self._profile.values) if self._profile else 1

    def forget(self) -> None:
        super().forget()
        self._latent: list[tuple[torch.Tensor, Array]] = []  # each feature with its numbers on the host
        self._guidance: list[tuple[torch.Tensor, Array]] = []

    def observe(
        self, step: int, output: torch.Tensor, sample: torch.Tensor, branches: Iterable[torch.Tensor] = ()
    ) -> torch.Tensor:
        if self._profile and not self.has_history and len(self.computed) < self.solver.steps:
            prediction = split_variance(output, sample)[0]
            if not self._profile.guidance and guidance_of(self.solver, step, prediction, branches) is not None:
                self._profile, self.fitted = None, {}  # runs without guidance say little of one with it
            elif not bands.has_grid(output):
                self._profile = self._profile.whole()
        return super().observe(step, output, sample, branches)

    def _on_host(self, feature: torch.Tensor) -> Array:
        if self._profile is None:
            return super()._on_host(feature)
        parts = bands.split(feature) if self._bands > 1 else [feature]
        return np.stack(list(map(super()._on_host, parts)), 1)

    def _new_prior(self, samples: int, size: int, precision: float) -> Prior:
        models = _learnt_models(self._profile, self.solver, self._side) if self._profile else None
        return _LearntPrior(self.solver, samples, size, precision, models)

    def _keep(
        self, step: int, prediction: torch.Tensor, sample: torch.Tensor, branches: Iterable[torch.Tensor]
    ) -> None:
        assert isinstance(self._prior, _LearntPrior)
        if self._profile is None:
            return
        if self._profile.latents and (latent := latent_of(self.solver, step, prediction, sample)) is not None:
            self._latent = [(latent.to(sample.dtype), self._on_host(latent))]
            self._prior.keep_latent(step)
        if self._profile.guidance and (added := guidance_of(self.solver, step, prediction, branches)) is not None:
            self._guidance = [
                *self._guidance[1 - GUIDANCE_WINDOW :],
                (added.to(prediction.dtype), self._on_host(added)),
            ]
            self._prior.keep_guidance(step)

    def _features(self) -> list[torch.Tensor]:
        return super()._features() + [tensor for tensor, _ in self._latent + self._guidance]

    def _features_on_host(self) -> list[Array]:
        return super()._features_on_host() + [numbers for _, numbers in self._latent + self._guidance]

    def _as_planned(self, end: int) -> bool:
        """Whether this stretch, and the values known at its start, are those that the plan foresaw."""
        return (*self._known, end) in self._stretches

    def _weights(self, step: int, end: int) -> Array:
        if rows := self.fitted.get(step):
            if self._as_planned(end) and len(rows[0]) == self._bands * len(self._features()):
                by_band = np.array(rows, dtype=float).reshape(len(rows), self._bands, -1).swapaxes(0, 1)
                return by_band[None] if self._profile else by_band
            if self._profile is None:
                text = "The guidance changed where the plan did not expect it; the dial's weights bridge the change."
                self._warn_once("plan_bridged", text)
        return super()._weights(step, end)

    def _sum(self, row: Row, step: int, sample: torch.Tensor) -> torch.Tensor:
        if self._profile is None:
            return super()._sum(row, step, sample)
        return bands.joined([Forecaster._sum(self, weights, step, sample) for weights in row])


def latent_of(solver: Solver, step: int, prediction: torch.Tensor, sample: torch.Tensor) -> torch.Tensor | None:
    """The flow-matching latent, where it is the starting noise plus a sum of values."""
    if solver.image is None or kind_of(solver) != "velocity" or sample.shape != prediction.shape:
        return None
    return weighted_sum([float(solver.sigmas[step] * solver.c_skip[step] + solver.image[1][step])], [sample])


def guidance_of(
    solver: Solver, step: int, guided: torch.Tensor, branches: Iterable[torch.Tensor]
) -> torch.Tensor | None:
    """What guidance added to the value, if a step had several branches, in one call or in many.

    Guidance leads on past the conditional branch, so that is the one which points most nearly where the result does.
    A pipeline may have changed the outputs' sign, and cut off a variance or a reference picture's tokens.
    """
    outputs = [
        part[tuple(map(slice, guided.shape))].to(guided.device)
        for output in branches
        if output.ndim == guided.ndim > 0
        for part in output.split(len(guided))
    ]
    outputs = [output for output in outputs if output.shape == guided.shape]
    if len(outputs) < 2:
        return None
    result = guided.float().reshape(-1, sample_size(guided))
    rows = torch.stack([output.float().reshape(result.shape) for output in outputs])
    along = (rows * result).sum(-1, keepdim=True) / (rows.norm(dim=-1, keepdim=True) + 1e-12)
    nearest = along.abs().argmax(0, keepdim=True)
    conditional = rows.take_along_dim(nearest, 0) * along.take_along_dim(nearest, 0).sign()
    return (float(solver.c_out[step]) * (result - conditional)).reshape(guided.shape)


class _LearntPrior(Prior):
    """Its linear models have a latent and guidance too, which become features as the forecaster keeps the real ones."""

    _latent: Sequence[Array] = ()
    _guidance: Sequence[Array] = ()

    def keep_latent(self, step: int) -> None:
        self._latent = [self._jittered(self._models.paths[1, ..., step, :] - self._tracker.drift(step, step), 0)]

    def keep_guidance(self, step: int) -> None:
        """Nearly all of a guided value's response to a drift is the guidance's. So this feature shows the drift."""
        response = self._values[..., -1, :] - self._models.paths[0, ..., step, :]
        added = self._jittered(self._models.paths[2, ..., step, :] + response, 1 + self._observed % GUIDANCE_WINDOW)
        self._guidance = [*self._guidance[1 - GUIDANCE_WINDOW :], added]

    def _features(self) -> Array:
        return np.concatenate([self._values, *self._latent, *self._guidance], -2)

    @staticmethod
    def _jittered(feature: Array, term: int) -> Array:
        feature[..., NOISE_TERMS + term :: feature.shape[-1] // 2] += EXTRA_JITTER
        return feature[..., None, :]


@functools.lru_cache(maxsize=4)
def _learnt_models(profile: Profile, solver: Solver, side: float) -> LinearModels:
    """The dial's mixture over stiffness, around the profile's paths at this loop's noise levels."""
    levels = solver.sigmas[:-1]
    learnt = np.pad(profile.at(levels), (*[(0, 0)] * 3, (MOST_EXTRAS, 0)))  # terms for the extra features' jitter
    learnt /= np.sqrt(np.square(profile.values).sum(-1).mean(-1) + 1e-12)[:, None, None]  # values of unit variance
    seen = np.diff(levels.clip(profile.levels[-1], profile.levels[0])) / np.minimum(np.diff(levels), -1e-12)
    unseen = 1 - np.where(np.diff(levels) < 0, seen, 1)[:, None]  # the share of each step beyond the profile's levels
    paths = []
    for doubt, smoothness in DOUBTS:
        moves = prior.movement(solver, side, prior.STOCHASTIC_SMOOTHNESS if solver.stochastic else smoothness)
        own = np.vstack([doubt * moves[:1], np.maximum(doubt, unseen) * np.diff(moves, axis=0)]).cumsum(0)
        own = np.broadcast_to(own, (len(profile.values), *own.shape))
        guided = [[own, 0 * own, own]] if profile.guidance else []  # the guidance moves as much again, by itself
        values, latents, guidance = np.concatenate([learnt, [own, 0 * own, 0 * own], *guided], -1)
        paths.append([values, latents[:, :1] + solver.response[:-1] @ values, guidance])
    stiffness = prior.STIFFNESS if profile.guidance else (SOFT, *prior.STIFFNESS)
    return prior.mixture(solver, side, np.stack(paths, 2), stiffness)
