"""Choose each step's weights by least squares, so that the latent follows the uncached run's.

A *stretch* is a computed step and the skipped steps after it. What the solver gets at each of them is a weighted sum of
the last few computed values: a forecast of that step's value, plus an even share of the error made so far.
The weights are fitted to a `Prior`, or by `calibrate` to a recorded run; `docs/method.md` gives the equations.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cache_dit.caching.steps.solver import Array, Solver, log_snr, side

WINDOW = 4  # computed values that a forecast may read
_NARROW = 1e-4  # a stretch this short repays nothing: its share could overflow in float16
_RECENT = 24  # steps after which a solver has nothing left of a value but its mark on the latent
_LONG = 64  # up to this many steps, merging old errors would save no time

# The linear models, for values of unit variance, with the log SNR as time.
EARLY, LATE = 0.3, 0.1  # its margins; the early one is divided by the latent's side
SPEED, MEMORY = 1 / 3, 1.5  # how fast the value moves, and the time in which it forgets its direction
SMOOTHNESS = (0.5, 1.25)  # how steeply the spectrum of that movement falls; 0 is Brownian motion
STOCHASTIC_SMOOTHNESS = 0.4  # the same, where fresh noise makes the predicted image nearly a random walk
STIFFNESS = (0.17, 0.43, 1.1, 2.7)  # how strongly the value responds to a shift of the latent; guidance raises it
DENOISING = 1.8  # that response at low noise, where it grows with the square root only
BIAS, JITTER = 0.03, 0.0007  # the network's own error: the smooth part, and what is new at each step
SHARPNESS, DECAY = 5.0, 0.75  # how much a model's past forecast errors count, and how they fade from step to step

_FREQUENCIES = np.geomspace(0.15, 25, 12)  # where the spectra are sampled
NOISE_TERMS = WINDOW + 2  # independent terms of jitter, used in turn


class ErrorTracker:
    """How far what the solver was given falls short of `truth`, the uncached run's values [..., steps, size]."""

    def __init__(self, solver: Solver, truth: Array) -> None:
        self.response, self.truth = solver.response, truth
        self._missed = np.zeros(truth.shape)
        self._merged = self._carrier = 0  # the errors before step `_merged` are all counted as those of step `_carrier`

    def drift(self, step: int, at: int) -> Array:
        """What the steps before `step` leave the latent before step `at` short of."""
        self._merge(step)
        drift = self.response[at, self._merged : step] @ self._missed[..., self._merged : step, :]
        return drift + self.response[at, self._carrier] * self._missed[..., self._carrier, :] if self._merged else drift

    def _merge(self, step: int) -> None:
        """Old errors all act alike from here on. Keeping their sum makes a step's cost the same in any long loop."""
        effect = self.response[step]
        while len(effect) > _LONG and self._merged < step - _RECENT:
            weaker, self._carrier = sorted((self._carrier, self._merged), key=lambda old: abs(effect[old]))
            if weaker != self._carrier and effect[weaker]:
                self._missed[..., self._carrier, :] += (
                    effect[weaker] / effect[self._carrier] * self._missed[..., weaker, :]
                )
            self._merged += 1

    def targets(self, step: int, end: int) -> Array:
        """Values for a stretch that would bring the latent back onto the uncached trajectory by its end."""
        reach = float(self.response[end, step:end].sum())
        repayment = self.drift(step, end)[..., None, :] / reach if abs(reach) > _NARROW else 0
        return self.truth[..., step:end, :] + repayment

    def record(self, step: int, given: Array) -> None:
        steps = slice(step, step + given.shape[-2])
        self._missed[..., steps, :] = self.truth[..., steps, :] - given


def dots(a: Array, b: Array) -> Array:
    return a @ b.swapaxes(-1, -2)


def solve(gram: Array, moments: Array) -> Array:
    """Least-squares weights [..., targets, values] from `dots(values, values)` and `dots(values, targets)`."""
    ridge = 1e-12 * (np.trace(gram, axis1=-2, axis2=-1) + 1e-12)
    return np.linalg.solve(gram + ridge[..., None, None] * np.eye(gram.shape[-1]), moments).swapaxes(-1, -2)


@dataclass(frozen=True, eq=False)
class LinearModels:
    paths: Array  # [quantities, ..., models, steps, terms], of the uncached run; the first quantity is the value
    slopes: Array  # [models, steps, terms]: how the value responds to a shift of the latent
    log_prior: Array  # [models]

    def __deepcopy__(self, memo: object) -> "LinearModels":
        return self  # it never changes


class Prior:
    """Linear models of the network, which go through the cached run beside each sample, under that sample's weights.

    A model's value is a random variable, held as its coefficients on independent terms, so that dot products are
    expectations. Arrays are [samples, models, steps, terms]. Models count by how well they have forecast the sample.
    Where the models have an axis of frequency bands, every array has it after the samples.
    """

    def __init__(
        self, solver: Solver, samples: int, size: int, precision: float, models: LinearModels | None = None
    ) -> None:
        self._models = models or _linear_models(solver, side(size))
        truth = self._models.paths[0]
        self._jitter = abs(solver.c_out) * np.hypot(JITTER, precision / 2)
        self._tracker = ErrorTracker(solver, np.broadcast_to(truth, (samples, *truth.shape)))
        self._values = self._tracker.truth[..., :0, :]
        self._loss = np.zeros((samples, *truth.shape[:-2]))
        self._observed = 0

    def observe(self, step: int, real: Array) -> Array | None:
        """Take in a computed step. `real` [samples, features, size] holds the features before it, and then its value.

        Returns the norm of each sample's error in forecasting that value, unless it is the first.
        """
        tracker = self._tracker
        # The model sees a latent that has drifted, so its value is off by its response to that.
        value = tracker.truth[..., step, :] - self._models.slopes[:, step] * tracker.drift(step, step)
        self._observed += 1
        value[..., self._observed % NOISE_TERMS :: value.shape[-1] // 2] += self._jitter[step] / 2**0.5
        tracker.record(step, value[..., None, :])
        known = self._features()
        self._values = np.concatenate([self._values[..., 1 - WINDOW :, :], value[..., None, :]], -2)
        if real.shape[-2] == 1:
            return None
        weights = solve(dots(known, known), dots(known, value[..., None, :]))[..., 0, :]
        errors = np.linalg.norm(weights @ real[..., :-1, :] - real[..., -1:, :], axis=-1) + 1e-20
        self._loss = DECAY * self._loss + np.log(errors)
        return (_softmax(self._log_posterior) * errors).sum(-1)

    def equations(self, step: int, end: int) -> tuple[Array, Array]:
        """Each sample's normal equations for the stretch that starts at `step`: a mixture of the models' own."""
        values, targets = self._features(), self._tracker.targets(step, end)
        gram, moments = dots(values, values), dots(values, targets)
        residual = np.square((solve(gram, moments) @ values - targets).mean(-2)).sum(-1) + 1e-15
        # Each model's residual counts relative to the least that it can reach, or the roughest would outweigh the rest.
        share = _softmax(self._log_posterior - np.log(residual))[..., None, None]
        return (share * gram).sum(-3), (share * moments).sum(-3)

    def apply(self, step: int, weights: Array) -> None:
        """The solver gets these weighted sums [samples or 1, steps, features], from `step` on."""
        self._tracker.record(step, weights[..., None, :, :] @ self._features())

    def _features(self) -> Array:
        """What the weights apply to, [samples, models, features, terms]."""
        return self._values

    @property
    def _log_posterior(self) -> Array:
        return self._models.log_prior - SHARPNESS * self._loss


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@functools.lru_cache(maxsize=4)
def _linear_models(solver: Solver, side: float) -> LinearModels:
    """The dial's models, which know nothing of the network."""
    paths = [
        np.hstack([np.ones((solver.steps, 1)), movement(solver, side, smoothness)])
        for smoothness in ([STOCHASTIC_SMOOTHNESS] if solver.stochastic else SMOOTHNESS)
    ]
    return mixture(solver, side, np.array([paths]))


def mixture(solver: Solver, side: float, paths: Array, stiffness: Sequence[float] = STIFFNESS) -> LinearModels:
    """A model for each of `paths` [quantities, ..., paths, steps, terms] at each `stiffness`."""
    sigmas = solver.sigmas[:-1, None]
    if solver.stochastic:  # fresh noise soon washes a drift out
        kinds = [(np.zeros_like(sigmas), 1.0)]
    else:
        early = EARLY / side
        kinds = [(k * sigmas / (1 - sigmas + early) + DENOISING * k**0.5 / (sigmas + LATE), k**-0.5) for k in stiffness]
    paths = np.pad(paths, (*[(0, 0)] * (paths.ndim - 1), (NOISE_TERMS, 0)))
    responds = np.repeat([0, 1], paths.shape[-1])  # half of the latent's directions respond, and half do not
    slopes, weights = map(np.array, zip(*kinds * paths.shape[-3], strict=True))
    return LinearModels(np.tile(paths, 2).repeat(len(kinds), -3) / 2**0.5, slopes * responds, np.log(weights))


def movement(solver: Solver, side: float, smoothness: float) -> Array:
    """[steps, terms]: how the value of a network that we know nothing of moves over the loop."""
    sigmas = solver.sigmas[:-1, None]
    # A network's error is of one size in its output, so a large `c_out` magnifies it. It drifts with the unclipped SNR.
    bias = BIAS * abs(solver.c_out[:, None]) * _motion(log_snr(sigmas, 0.003, 0.01), 1.5, _FREQUENCIES[:9:2])
    return np.hstack([SPEED * _motion(log_snr(sigmas, EARLY / side, LATE), smoothness), bias])


def _motion(times: Array, smoothness: float, frequencies: Array = _FREQUENCIES) -> Array:
    """Fourier features [steps, terms] of a path whose slope has a Matérn spectrum, and about unit variance."""
    cycles = frequencies * MEMORY
    power = cycles / (1 + cycles**2) ** smoothness / (cycles / (1 + cycles**2)).sum()
    waves = np.sqrt(power) / frequencies * np.exp(1j * frequencies * times)
    return np.hstack([waves.real, waves.imag])
