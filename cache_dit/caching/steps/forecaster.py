"""Forecast a denoising loop's skipped steps, and repay their error after the next computed one."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
import torch

from cache_dit.caching.forecast import weighted_sum
from cache_dit.caching.steps.prior import WINDOW, Prior, solve
from cache_dit.caching.steps.schedule import FEWEST_COMPUTED, speedup_for
from cache_dit.caching.steps.solver import Array, Solver

MEASURED = 8192  # about this many numbers of each sample go to the host at a computed step
LARGE_ERROR = 2.0  # a run has gone badly if a relative forecast error is above this, or above its speed-up
_SHRINKING = 0.25  # a value that is less than this share of the last one is passing through zero, and is no measure
_MOST_ROWS = 64  # the rows of a two-dimensional latent are samples up to here, and tokens beyond

Row = list | torch.Tensor  # a weight for each feature: a number, or a tensor with one for each sample


class Forecaster:
    """Follows the guided outputs of one loop. It knows no pipeline, and holds `WINDOW` latents, in float32.

    At each step ask `should_compute`. Give the solver `observe(step, output, sample)` if the model ran, and
    `forecast(step, sample)` if not. Only `observe` waits for the device.
    """

    def __init__(self, solver: Solver, computed: frozenset[int]) -> None:
        self.solver, self.computed = solver, computed  # the caller may still move some of `computed`
        self.errors: dict[int, float] = {}  # relative, of the forecast that each computed step after a gap replaced
        self._largest_error = 0.0  # the root mean square of `_peaks`, which outlasts `forget`
        self.forget()

    def forget(self) -> None:
        """Drop the history and the error to repay, because the function being followed has changed."""
        self._prior: Prior | None = None
        self._known: dict[int, torch.Tensor] = {}
        self._measured: list[Array] = []  # some numbers of each, on the host
        self._peaks = np.zeros(1)  # each sample's largest relative forecast error
        self._rows: dict[int, Row] = {}  # the weights of each step in the current stretch
        self._exact = True  # no step has been skipped since

    @property
    def nbytes(self) -> int:
        return sum(feature.nbytes for feature in self._features())

    @property
    def has_history(self) -> bool:
        return bool(self._known)

    def should_compute(self, step: int) -> bool:
        return step in self.computed

    def forecast(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        """The output of a skipped step."""
        self._exact = False
        if step not in self._rows:  # a second scheduler, for audio, can be told to skip what it meant to compute
            self._plan(step)
        return self._output(step, sample)

    def observe(
        self, step: int, output: torch.Tensor, sample: torch.Tensor, branches: Iterable[torch.Tensor] = ()
    ) -> torch.Tensor:
        """Record a computed step's output, and return it with its share of the repayment.

        `branches` are the outputs of the step's calls, before guidance combined them. Only a plan reads them.
        """
        if len(self.computed) == self.solver.steps:
            return output
        self._dtype, (prediction, self._variance) = output.dtype, split_variance(output, sample)
        value = self._value(step, prediction, sample)
        self._measure(step, value)
        self._known = dict([*list(self._known.items())[1 - WINDOW :], (step, value)])
        self._keep(step, prediction, sample, branches)
        if self._exact and self._end(step) == step + 1:
            return output
        self._plan(step)
        return self._output(step, sample)

    def advice(self) -> str | None:
        """After the last computed step: a warning, if the measured errors show that the picture has suffered."""
        steps, count = self.solver.steps, len(self.computed)
        if not math.isfinite(self._largest_error):
            return "The model's output was not finite, and forecasts spread that over the whole sample. Try speedup=1."
        if self.solver.stochastic or count < FEWEST_COMPUTED or self._largest_error < min(steps / count, LARGE_ERROR):
            return None
        return (
            f"The forecasts missed badly with {count} of {steps} steps computed, so the picture may be damaged."
            f" Use {speedup_for(steps, math.ceil(1.5 * count))}, or {count} steps with no cache."
        )

    def _measure(self, step: int, value: torch.Tensor) -> None:
        numbers = self._on_host(value)
        real = np.stack([*self._features_on_host(), numbers], -2)
        self._measured = [*self._measured[1 - WINDOW :], numbers]
        if self._prior is None:
            self._prior = self._new_prior(len(numbers), sample_size(value), torch.finfo(self._dtype).eps)
        with np.errstate(all="ignore"):  # a sample that the model has made NaN stays so, alone
            errors = self._prior.observe(step, real)
            if errors is None:
                return
            errors = _norms(errors)
            norms = np.array([_norms(numbers) for numbers in self._measured[-2:]]) + 1e-12
            relative, peaks = errors / norms[-1], errors / np.maximum(norms[-1], _SHRINKING * norms[0])
        self._peaks = np.maximum(self._peaks, np.where(np.isfinite(peaks), peaks, np.inf))
        self._largest_error = max(self._largest_error, np.square(self._peaks).mean() ** 0.5)
        if step - 1 not in self._known:
            self.errors[step] = float(relative.mean())

    def _on_host(self, feature: torch.Tensor) -> Array:
        """[samples, about `MEASURED`]: the same few numbers of any tensor of this shape. It waits for the device."""
        size = sample_size(feature)
        stride = next(n for n in itertools.count(max(size // MEASURED, 1)) if math.gcd(n, size) == 1)  # meets each axis
        return feature.detach().reshape(-1, size)[:, ::stride].cpu().double().numpy()

    def _new_prior(self, samples: int, size: int, precision: float) -> Prior:
        return Prior(self.solver, samples, size, precision)

    def _keep(
        self, step: int, prediction: torch.Tensor, sample: torch.Tensor, branches: Iterable[torch.Tensor]
    ) -> None:
        """Store what else the forecasts may read. The dial reads only the values."""

    def _features(self) -> list[torch.Tensor]:
        """What the weights apply to. The values come first."""
        return list(self._known.values())

    def _features_on_host(self) -> list[Array]:
        return self._measured

    def _end(self, step: int) -> int:
        return next(filter(self.should_compute, range(step + 1, self.solver.steps)), self.solver.steps)

    def _plan(self, step: int) -> None:
        assert self._prior is not None
        weights = self._weights(step, self._end(step))
        self._prior.apply(step, weights)
        steps = range(step, step + weights.shape[-2])
        by_step = np.moveaxis(weights / self.solver.c_out[steps, None], (-2, 0), (0, -1))  # [steps, features, samples]
        if len(weights) == 1:
            self._rows = dict(zip(steps, by_step[..., 0].tolist(), strict=True))
        else:  # so that a skipped step finds its weights on the device
            latest = self._known[max(self._known)]
            table = torch.from_numpy(by_step).float().to(latest.device, non_blocking=True)
            self._rows = dict(zip(steps, table[(..., *[None] * (latest.ndim - 1))], strict=True))

    def _weights(self, step: int, end: int) -> Array:
        """[samples or 1, steps, features]: for each step of the stretch that starts here, a weight on each feature."""
        assert self._prior is not None
        with np.errstate(all="ignore"):
            weights = solve(*self._prior.equations(step, end))
        if self._exact:  # there is nothing to repay yet
            weights[..., 0, :] = np.eye(weights.shape[-1])[len(self._known) - 1]
        return weights

    def _value(self, step: int, prediction: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        return weighted_sum([float(self.solver.c_out[step]), float(self.solver.c_skip[step])], [prediction, sample])

    def _output(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        output = self._sum(self._rows[step], step, sample).to(self._dtype)
        return output if self._variance is None else torch.cat([output, self._variance], dim=1)

    def _sum(self, row: Row, step: int, sample: torch.Tensor) -> torch.Tensor:
        weights = [*row, float(-self.solver.c_skip[step] / self.solver.c_out[step])]
        return weighted_sum(weights, [*self._features(), sample])


def _norms(numbers: Array) -> Array:
    """One for each sample."""
    return np.linalg.norm(numbers.reshape(len(numbers), -1), axis=1)


def sample_size(latents: torch.Tensor) -> int:
    """How many numbers one sample of the batch has."""
    has_batch = latents.ndim > 2 or (latents.ndim == 2 and len(latents) <= _MOST_ROWS)
    return latents.shape[has_batch:].numel()


def split_variance(output: torch.Tensor, sample: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The prediction, and the learned variance that some models append to it, which is only reused."""
    if sample.ndim < 2 or output.shape != (len(sample), 2 * sample.shape[1], *sample.shape[2:]):
        return output, None
    prediction, variance = output.chunk(2, dim=1)
    return prediction, variance.clone()
