"""Steps and forecasts for a loop that has told us only its number of steps, which may be wrong."""

import functools

import numpy as np
import torch

from cache_dit.caching.forecast import weighted_sum
from cache_dit.caching.steps.forecaster import Forecaster
from cache_dit.caching.steps.prior import WINDOW, Prior, solve
from cache_dit.caching.steps.schedule import get_schedule
from cache_dit.caching.steps.solver import Array, Solver

SHIFT = 2.0  # of the sigmas that we assume: between even ones and the usual flow model's, of 3 or more
CAUTION = 1.5  # a drift is taken for so much larger: we cannot see the guidance, under which repayment overshoots
FOLLOWING = 0.5  # of the output's slope in the latents, as fitted; the fit overrates it where they move smoothly
NO_LATENTS = torch.empty(0)


@functools.lru_cache(maxsize=4)
def _assumed(steps: int) -> Solver:
    """Euler's method."""
    even = np.linspace(1, 0, steps + 1)
    sigmas = SHIFT * even / (1 + (SHIFT - 1) * even)
    return Solver(sigmas, np.ones(steps), np.zeros(steps), CAUTION * np.tri(steps + 1, steps, -1) * np.diff(sigmas))


class BareSchedule:
    def __init__(self, steps: int, size: int, budget: int) -> None:
        self.steps, self.size, self.budget = steps, size, budget
        self.rounds = 1  # how often the solver calls the model at one timestep; each round adds a `budget`
        self.latest = -1  # the last step that was computed
        self.computed = self._place(budget)

    def _place(self, count: int) -> frozenset[int]:
        """Step 1 is among them: it gives the first slope, and shows whether step 0 was understood."""
        chosen = sorted(get_schedule(_assumed(self.steps).sigmas, count, self.size))
        return frozenset([0, 1, *chosen[2:]][:count])

    def computes(self, step: int, repeat: int, forced: bool) -> bool:
        """Whether the model runs for the solver's first call at this timestep, or for its `repeat`-th one after that.

        A corrector, such as Heun's, has nearly the predictor's latents. So the budget goes to first calls, and the
        others reuse their output: at half the work, that is still a method of second order.
        """
        if repeat >= self.rounds:
            self.rounds = repeat + 1
            self.computed = self._place(min(self.budget * self.rounds, self.steps))
        if repeat and self.latest == step:
            return forced or step < self.budget * self.rounds - repeat * self.steps
        share = len(self.computed) / self.steps  # beyond the declared steps, it is spread evenly
        due = step in self.computed if step < self.steps else int((step + 1) * share) > int(step * share)
        if due or forced:
            self.latest = step
        return due or forced


class BareForecaster(Forecaster):
    """Forecasts one output of one branch, and repays its errors, with the prior's weights for the assumed solver.

    The weights depend on no data, so all branches get the same, and CFG's sum of them is forecast in that way too.
    A last term lets the output follow the latents, which may have drifted or been given fresh noise.
    """

    def __init__(self, schedule: BareSchedule, dtype: torch.dtype) -> None:
        super().__init__(_assumed(schedule.steps), schedule.computed)
        self._prior: Prior = Prior(self.solver, 1, schedule.size, torch.finfo(dtype).eps)
        self._latents: list[torch.Tensor] = []  # from which the known outputs were computed
        self._slope: torch.Tensor | None = None  # how far each sample's output follows them

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(latents.nbytes for latents in self._latents)

    def observe(self, step: int, output: torch.Tensor, sample: torch.Tensor, branches: object = ()) -> torch.Tensor:
        """The `sample` is the model's input, and is kept uncopied."""
        self._known = dict([*list(self._known.items())[1 - WINDOW :], (step, output.detach().clone())])
        self._latents = [*self._latents[1 - WINDOW :], _matching(sample, output)]
        self._slope = _slope(self._latents[-1], output)
        self._prior.observe(step, np.zeros((1, 1, 0)))  # with no values to judge its models by
        self._plan(step)
        return output if self._exact else self._output(step, sample)

    def forecast(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        """A corrector that reuses its predictor's output leaves nothing to repay."""
        return self._output(step, sample) if step in self._known else super().forecast(step, sample)

    def _weights(self, step: int, end: int) -> Array:
        weights = _summing_to_one(*(part[0] for part in self._prior.equations(step, end)))
        if self._exact:
            weights[0] = np.eye(len(self._known))[-1]
        return weights[None]

    def _output(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        outputs = list(self._known.values())
        total = weighted_sum(self._rows[step], outputs)
        if self._slope is not None:
            latents = _matching(sample, total)
            strayed = latents - weighted_sum(self._rows[step], self._latents)
            total[tuple(map(slice, latents.shape))].add_(self._slope * strayed)
        return total.to(outputs[-1].dtype)


def _summing_to_one(gram: Array, moments: Array) -> Array:
    """The least-squares weights [steps, values] among those that leave a constant output as it is."""
    *weights, cheapest = solve(gram, np.column_stack([moments, np.ones(len(gram))]))
    return np.array([row + (1 - row.sum()) * cheapest / cheapest.sum() for row in weights])


def _slope(latents: torch.Tensor, output: torch.Tensor) -> torch.Tensor | None:
    if not latents.numel():
        return None
    x, y, dims = latents.float(), output[tuple(map(slice, latents.shape))].float(), tuple(range(1, latents.ndim))
    x = x - x.mean(dims, keepdim=True)
    return FOLLOWING * ((x * y).sum(dims, keepdim=True) / (x.square().sum(dims, keepdim=True) + 1e-12)).clamp(min=0)


def _matching(latents: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """The part of the latents that the output answers, if any. Either may have further channels: a mask, a variance."""
    if (latents.ndim, latents.device) != (output.ndim, output.device) or latents.ndim < 2:
        return NO_LATENTS
    differing = sum(a != b for a, b in zip(latents.shape, output.shape, strict=True))
    return latents[tuple(map(slice, output.shape))] if differing < 2 and latents.is_floating_point() else NO_LATENTS
