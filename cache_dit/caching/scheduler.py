"""The dial inside one request's scheduler, for servers that batch requests step by step. No model is hooked."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from cache_dit import hooks, ranks, trees
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.runtime.pipeline_run import sample_of
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.runtime.timesteps import Timestep, Timesteps
from cache_dit.caching.steps import schedulers
from cache_dit.caching.steps.dial import Source, plan_key
from cache_dit.caching.steps.driver import Branches, Driver, SchedulerDriver
from cache_dit.caching.steps.forecaster import sample_size
from cache_dit.caching.wrapper import WrapperRun, checked_changes, checked_source
from cache_dit.logger import Notes
from cache_dit.models.protocols import Scheduler

_notes = Notes()  # each request has a wrapper of its own, and the log should not repeat itself for each


def wrap_scheduler(
    scheduler: Scheduler,
    cache_config: Plan | Sequence[Plan] | None = None,
    *,
    speedup: float | None = None,
    min_computed_steps: int | None = None,
    changes_at: Iterable[float] = (),
) -> Any:
    """Return a copy of `scheduler` whose `needs_model` says whether the coming step needs the model's output.

    Where it does not, give `step` None; an output is ignored there. The settings are those of `enable_cache`.
    `changes_at` holds the timesteps below which another model or prompt takes over, such as Wan 2.2's boundary.
    `step` also takes `branches=`, the model's outputs before guidance combined them, which a plan can read.
    """
    inner = scheduler._request.scheduler if type(scheduler) is WrappedScheduler else scheduler
    if not hooks.can_hook_step(inner):
        raise TypeError(f"scheduler must be a scheduler object, with a `step` method; got {scheduler!r:.80}")
    source, changes = checked_source(cache_config, speedup, min_computed_steps), checked_changes(changes_at, -math.inf)
    with hooks.hook_step(None):  # a cached pipeline may have hooked the original; the copy is plain
        return WrappedScheduler(_Request(copy.deepcopy(inner), source, changes))


def latest_stats(scheduler: object) -> list[CacheStats] | None:
    """The statistics of a wrapped scheduler's loop so far; None for anything else."""
    if type(scheduler) is not WrappedScheduler:
        return None
    return scheduler._request.report() if scheduler._request.computed else []


class WrappedScheduler:
    """Passes for the scheduler that it holds: attributes, methods and their signatures, and `isinstance`."""

    _request: "_Request"

    def __init__(self, request: "_Request") -> None:
        vars(self)["_request"] = request

    @property
    def needs_model(self) -> bool:
        """Whether the coming `step` needs the model's output. Asking changes nothing, and waits for no device."""
        return self._request.needs_model()

    @property
    def step(self) -> Callable[..., object]:
        @functools.wraps(self._request.scheduler.step)  # loops look in its signature for `generator` and `eta`
        def step(*args: object, branches: object = None, **kwargs: object) -> object:
            return self._request.step(args, kwargs, trees.tensors(branches).values())

        return step

    @property
    def set_timesteps(self) -> Callable[..., object]:
        @functools.wraps(self._request.scheduler.set_timesteps)
        def set_timesteps(*args: object, **kwargs: object) -> object:
            result = self._request.scheduler.set_timesteps(*args, **kwargs)
            self._request.restart()
            return result

        return set_timesteps

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._request.scheduler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request.scheduler, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(WrappedScheduler):
            raise AttributeError(f"`{name}` of a wrapped scheduler cannot be set; change the scheduler, then wrap it")
        setattr(self._request.scheduler, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._request.scheduler, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._request.scheduler), "needs_model"]

    def __len__(self) -> int:
        return len(self._request.scheduler)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"wrap_scheduler({self._request.scheduler!r})"

    def __deepcopy__(self, memo: dict[int, object]) -> "WrappedScheduler":
        memo.update((id(shared), shared) for shared in (_notes, self._request.own_source))
        return WrappedScheduler(copy.deepcopy(self._request, memo))

    def __copy__(self) -> "WrappedScheduler":
        return copy.deepcopy(self)  # a copy that shared the history would spoil it

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return WrappedScheduler, (self._request,)


class _Request(WrapperRun):
    """A scheduler, and its current loop."""

    def __init__(self, scheduler: Any, source: Source, changes: Sequence[float]) -> None:
        self.scheduler, self.own_source, self.changes = scheduler, source, changes
        self.restart()

    def restart(self) -> None:
        super().__init__(type(self.scheduler).__name__, self.own_source, _notes)
        self.loop, self.times = SchedulerDriver(), Timesteps(None, None)

    def needs_model(self, step: int | None = None) -> bool:
        step = self._coming_step() if step is None else step
        if 0 <= step == len(self.computed) - 1:
            return self.computed[step]
        if self.exact or not self.loop.driver or self._strays(step):
            return True
        return self.loop.driver.needs_model(step) or (step == 1 and self.times.unsure)

    def step(self, args: tuple[object, ...], kwargs: trees.Arguments, branches: Branches) -> object:
        taken: dict[int, bool] = {}

        def answer(scheduler: Scheduler, arguments: trees.Arguments) -> object:
            output, step = next(iter(arguments.values())), self._step_at(arguments.get("timestep"))
            taken[step] = self.needs_model(step)
            if output is None and taken[step]:
                why = "is True" if self.needs_model() else "speaks for the next of `timesteps`, and this is another"
                raise ValueError(f"step {step} needs the model's output, and got None: `needs_model` {why}")
            if self.exact or self.source.speedup == 1:
                return output
            return self._answer(step, output, arguments, branches)

        with hooks.hook_step(answer, [self.scheduler]):
            result = self.scheduler.step(*args, **kwargs)
        self.computed += [needed for step, needed in taken.items() if step != len(self.computed) - 1]
        return result

    def _coming_step(self) -> int:
        """A scheduler that counts its steps is believed: a loop may set it back after a preview."""
        if not self.computed or not hasattr(self.scheduler, "step_index"):
            return len(self.computed)
        return int(self.scheduler.step_index or self.times.start) - self.times.start

    def _step_at(self, timestep: Timestep) -> int:
        """A scheduler that does not count reads the timestep on the host anyway, so this adds no wait."""
        if not self.computed:
            self.times = Timesteps(self.scheduler, timestep)
        elif not hasattr(self.scheduler, "step_index"):
            return self.times.step_at(timestep, len(self.computed))
        return self._coming_step()

    def _strays(self, step: int) -> tuple[str, str] | None:
        """The code and the reason, if the loop cannot be followed to this step."""
        if not 0 <= len(self.computed) - step <= 1 or step >= self.times.left:
            return "unfollowed_loop", "the loop does not take its `timesteps` in order, after `set_timesteps`"
        return ("repeated_timestep", reason) if (reason := self.loop.lost(step)) else None

    def _answer(self, step: int, output: Any, arguments: trees.Arguments, branches: Branches) -> object:
        needed, sample = self.needs_model(step), sample_of(arguments)
        if stray := self._strays(step):
            self.fall_back(*stray)
        elif not torch.is_tensor(sample) or (needed and not torch.is_tensor(output)):
            self.fall_back("unfollowed_loop", "its `step` takes no output and `sample`")
        elif getattr(output, "requires_grad", False) and torch.is_grad_enabled():
            self.fall_back("gradients", "a forecast has no gradient; if you need none, use torch.no_grad()")
        elif self.loop.follows(step, sample, arguments, lambda: self._start(sample, arguments)) and self.loop.driver:
            output = self.loop.answer(step, output if self.loop.driver.needs_model(step) else None, sample, branches)
            self.held = max(self.held, self.loop.driver.nbytes)
        if output is None:
            raise ValueError("the step got None, but `needs_model` speaks only for latents of the first step's size")
        return output

    def _start(self, sample: torch.Tensor, arguments: trees.Arguments) -> Driver:
        solver = schedulers.describe(self.scheduler, self.times.start, self.times.left, arguments)
        size, warn_once = sample_size(sample), self.notes.warn_once
        if any(ranks.server_groups()):  # ranks must skip the same steps, also where their shards are uneven
            size = ranks.largest_on_server(size, sample.device)
        forecaster = self.source.forecaster(solver, size, plan_key(solver, scheduler=self.scheduler), warn_once)
        self.errors = forecaster.errors
        return Driver(forecaster, warn_once, map(self.times.step_below, self.changes))
