"""Record uncached loops, and learn the model's profile from them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from cache_dit.caching import session
from cache_dit.caching.plans import bands
from cache_dit.caching.plans.forecaster import guidance_of, latent_of
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.profile import FEWEST_LEVELS, Profile, kind_of, pooled, profile_of, profiled_steps
from cache_dit.caching.steps.dial import Dial, PlanKey
from cache_dit.caching.steps.forecaster import Forecaster, split_variance
from cache_dit.caching.steps.policy import StepCache
from cache_dit.caching.steps.solver import Array, Solver
from cache_dit.logger import Warn
from cache_dit.models.protocols import Scheduler, Target

Make = Callable[[Solver, int, PlanKey], Forecaster]

_KEPT = 2**20  # numbers of one uncached loop that are kept; a random share of a large latent fits as well as all


class Recording(Forecaster):
    """An uncached loop. It keeps some elements of each step's value, in their order, on the host."""

    def __init__(self, solver: Solver, size: int, key: PlanKey) -> None:
        super().__init__(solver, frozenset(range(solver.steps)))
        self.size, self.key = size, key
        self.values: list[Array] = []
        self._profiled: dict[int, list[Array]] = {step: [] for step in profiled_steps(solver)}

    @property
    def complete(self) -> bool:
        return len(self.values) == self.solver.steps

    def observe(
        self, step: int, output: torch.Tensor, sample: torch.Tensor, branches: Iterable[torch.Tensor] = ()
    ) -> torch.Tensor:
        prediction = split_variance(output, sample)[0]
        value = self._value(step, prediction, sample)
        if not step:
            count = min(value.numel(), _KEPT // self.solver.steps)
            chosen = np.random.default_rng(0).choice(value.numel(), count, replace=False)
            self.shape, self._chosen = value.shape, torch.from_numpy(np.sort(chosen)).to(value.device)
        self.values.append(numbers := self.thin(value))
        if step in self._profiled:
            extras = (
                latent_of(self.solver, step, prediction, sample),
                guidance_of(self.solver, step, prediction, branches),
            )
            self._profiled[step] = [numbers, *(np.zeros_like(numbers) if t is None else self.thin(t) for t in extras)]
        return output

    def thin(self, value: torch.Tensor) -> Array:
        """[bands, elements]"""
        parts = bands.split(value) if bands.has_grid(value) else [value]
        return torch.stack([part.detach().flatten()[self._chosen] for part in parts]).cpu().double().numpy()

    def profile(self) -> Profile | None:
        if not self.complete:
            return None
        levels = self.solver.sigmas[list(self._profiled)]
        return profile_of(kind_of(self.solver), levels, np.stack(list(self._profiled.values()), 2))


class Recorder:
    """Learns a plan from uncached generations that are made anyway. They may differ in size, steps and guidance."""

    def __init__(self) -> None:
        self._learnt: list[tuple[PlanKey, Profile]] = []

    def __len__(self) -> int:
        return len(self._learnt)

    @contextmanager
    def recording(self, pipe: Target, scheduler: Scheduler | None = None) -> Iterator[None]:
        """Inside, `pipe` runs uncached. A loop that stops early, or is not finite, is left out."""
        with recorded(pipe, scheduler) as loops:
            yield
        self._learnt += [(loop.key, profile) for loop in loops if (profile := loop.profile())]

    def plan(self, speedup: float) -> Plan:
        """A plan for any call of the first model that was recorded. `speedup` is only its default."""
        if not self._learnt:
            raise ValueError(f"no generation had a finite loop of {FEWEST_LEVELS} or more steps that could be followed")
        first = self._learnt[0][0]
        alike = [
            profile for key, profile in self._learnt if all(key[name] == first[name] for name in ("model", "sizes"))
        ]
        profile = pooled(alike)
        return for_any_call(speedup, first, profile and profile.usual())


def for_any_call(speedup: float, key: PlanKey, profile: Profile | None) -> Plan:
    """A plan that was fitted to no call in particular."""
    return Plan(float(speedup), key["model"], key["scheduler"], 0, (), key["sizes"], (), (), (), profile)


@contextmanager
def recorded(pipe: Target, scheduler: Scheduler | None) -> Iterator[list[Recording]]:
    """Yields the list in which the loops inside are recorded."""
    loops: list[Recording] = []

    def record(solver: Solver, size: int, key: PlanKey) -> Forecaster:
        loops.append(Recording(solver, size, key))
        return loops[-1]

    with forecast_by(record, pipe, scheduler):
        yield loops


def forecast_by(make: Make, pipe: Target, scheduler: Scheduler | None) -> AbstractContextManager[None]:
    """Inside, each loop of `pipe` has the forecaster that `make` returns, whatever cache is enabled."""
    return session.temporarily(pipe, StepCache(_MadeSource(make=make)), scheduler)


@dataclass(frozen=True, kw_only=True)
class _MadeSource(Dial):
    make: Make

    def forecaster(self, solver: Solver, size: int, key: PlanKey, warn_once: Warn) -> Forecaster:
        return self.make(solver, size, key)
