"""Follow the uncached trajectory: forecast the skipped steps, and repay the error at the next computed one."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from cache_dit.caching import samplers
from cache_dit.caching.forecast import line_weights, weighted_sum
from cache_dit.caching.schedule import Say, budget, spread


class Trajectory:
    """One loop's guided outputs, where they enter `scheduler.step`."""

    def __init__(self, sampler: samplers.Sampler, computed: frozenset[int]) -> None:
        self.sampler, self.computed = sampler, computed
        self.errors: dict[int, torch.Tensor] = {}
        self.forget()

    def forget(self) -> None:
        """Drop history and debt, because the function being followed has changed."""
        self._known: dict[int, torch.Tensor] = {}
        self._skipped: dict[int, dict[int, float]] = {}

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self._known.values())

    def forecast(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        """The output of a skipped step."""
        weights = line_weights(list(self._known), step)
        self._skipped[step] = dict(zip(self._known, weights, strict=True))
        p, q = self.sampler.velocity[step]
        output = weighted_sum([w / p for w in weights], list(self._known.values()))
        if q:
            output[:, : sample.shape[1]].add_(sample, alpha=-q / p)
        return output.to(self._dtype)

    def correct(self, step: int, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        """Record a computed step's output, and return it with the skipped steps' debt repaid."""
        p, q = self.sampler.velocity[step]
        velocity = weighted_sum([p], [output])
        if q:
            velocity[:, : sample.shape[1]].add_(sample, alpha=q)
        if self._skipped:
            guess = weighted_sum(line_weights(list(self._known), step), list(self._known.values()))
            self.errors[step] = (guess - velocity).norm() / velocity.norm().clamp(min=1e-12)
        self._known = dict([*list(self._known.items())[-2:], (step, velocity)])
        self._dtype = output.dtype
        skipped, self._skipped = self._skipped, {}
        levels = self.sampler.levels
        if not skipped or not self.sampler.repays or levels[step] == levels[step + 1]:
            return output
        debt = dict.fromkeys(self._known, 0.0)
        for i, given in skipped.items():
            share = (levels[i] - levels[i + 1]) / (levels[step] - levels[step + 1]) / p
            for j in debt:
                due = math.prod((i - k) / (j - k) for k in debt if k != j)
                debt[j] += share * (due - given.get(j, 0.0))
        return weighted_sum([1.0, *debt.values()], [output, *self._known.values()]).to(output.dtype)


@dataclass(frozen=True)
class Dial:
    """Plans each loop from its scheduler and one number; `None` is the default saving."""

    speedup: float | None = None

    def schedule(self, steps: int, say: Say) -> frozenset[int]:
        """The computed steps where there is no scheduler to ask."""
        return spread(steps, budget(steps, self.speedup, say))

    def follow(self, model: torch.nn.Module, scheduler: Any, start: int, steps: int, say: Say, options: Any = None) -> Trajectory:
        """For a loop of `steps` calls of `scheduler.step`, from `scheduler.timesteps[start]` on."""
        return Trajectory(samplers.describe(scheduler, start, steps), self.schedule(steps, say))
