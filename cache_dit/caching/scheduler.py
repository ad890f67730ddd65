"""The dial inside one request's scheduler, for servers that batch requests step by step. No model is hooked."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from cache_dit import checks, hooks, ranks, trees
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.sources import overridden, source_of
from cache_dit.caching.runtime import overrides
from cache_dit.caching.runtime.pipeline_run import sample_of
from cache_dit.caching.runtime.stats import CacheStats, counted
from cache_dit.caching.steps import schedulers
from cache_dit.caching.steps.dial import Source, plan_key
from cache_dit.caching.steps.driver import Driver, SchedulerDriver
from cache_dit.caching.steps.forecaster import sample_size
from cache_dit.logger import Notes
from cache_dit.models.protocols import Scheduler

Timestep = torch.Tensor | float | None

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
    """
    inner = scheduler._request.scheduler if type(scheduler) is WrappedScheduler else scheduler
    if not hooks.can_hook_step(inner):
        raise TypeError(f"scheduler must be a scheduler object, with a `step` method; got {scheduler!r:.80}")
    source = source_of(cache_config, speedup, min_computed_steps)
    if source is None:
        hint = "; for the dial, write speedup=" if isinstance(cache_config, int | float) else ""
        raise TypeError(f"cache_config must be a Plan or a list of plans; got {cache_config!r:.80}{hint}")
    if not isinstance(changes_at, Iterable):
        raise TypeError(f"changes_at must be a list of timesteps; got {changes_at!r:.80}")
    changes = [time.item() if torch.is_tensor(time) else time for time in changes_at]
    for time in changes:
        checks.number("each of changes_at", time, -math.inf)
    with hooks.hook_step(None):  # a cached pipeline may have hooked the original; the copy is plain
        return WrappedScheduler(_Request(copy.deepcopy(inner), source, changes))


def latest_stats(scheduler: object) -> list[CacheStats] | None:
    """The statistics of a wrapped scheduler's loop so far; None for anything else."""
    return scheduler._request.report() if type(scheduler) is WrappedScheduler else None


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
        def step(*args: object, **kwargs: object) -> object:
            return self._request.step(*args, **kwargs)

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


class _Request:
    """A scheduler, and its current loop. That loop's first step shows where in `timesteps` it starts."""

    def __init__(self, scheduler: Any, source: Source, changes: Sequence[float]) -> None:
        self.scheduler, self.own_source, self.changes = scheduler, source, changes
        self.restart()

    def restart(self) -> None:
        self.source, self.notes = self.own_source, Notes(_notes)
        self.loop: SchedulerDriver | None = SchedulerDriver()  # None once the rest runs uncached
        self.timesteps: list[float] = []  # the scheduler's, on the host
        self.start = self.held = 0
        self.computed: list[bool] = []  # for each step that has been taken
        self.errors: dict[int, float] = {}
        override = overrides.in_force(self.notes.warn_once)
        if override and (source := overridden(self.source, override.config)):
            self.source = source
        elif override:
            self.notes.warn_once("no_effect", "A wrapped scheduler has no blocks or layers, so it keeps its settings.")

    def needs_model(self, step: int | None = None) -> bool:
        step = self._coming_step() if step is None else step
        if 0 <= step == len(self.computed) - 1:
            return self.computed[step]
        driver = self.loop.driver if self.loop else None
        return driver is None or self._strays(step) is not None or driver.needs_model(step) or self._is_unsure(step)

    def _is_unsure(self, step: int) -> bool:
        """Only step 1 shows at which of two equal timesteps img2img began, if the scheduler does not count: PNDM."""
        if step != 1 or hasattr(self.scheduler, "step_index"):
            return False
        return self.timesteps[self.start] == self.timesteps[self.start + 1]

    def step(self, *args: object, **kwargs: object) -> object:
        taken: dict[int, bool] = {}

        def answer(scheduler: Scheduler, arguments: trees.Arguments) -> object:
            output, step = next(iter(arguments.values())), self._step_at(arguments.get("timestep"))
            taken[step] = self.needs_model(step)
            if output is None and taken[step]:
                why = "is True" if self.needs_model() else "speaks for the next of `timesteps`, and this is another"
                raise ValueError(f"step {step} needs the model's output, and got None: `needs_model` {why}")
            return self._answer(step, output, arguments)

        with hooks.hook_step(answer, [self.scheduler]):
            result = self.scheduler.step(*args, **kwargs)
        self.computed += [needed for step, needed in taken.items() if step != len(self.computed) - 1]
        return result

    def _coming_step(self) -> int:
        """A scheduler that counts its steps is believed: a loop may set it back after a preview."""
        if not self.computed or not hasattr(self.scheduler, "step_index"):
            return len(self.computed)
        return int(self.scheduler.step_index or self.start) - self.start

    def _step_at(self, timestep: Timestep) -> int:
        """A scheduler that does not count reads the timestep on the host anyway, so this adds no wait."""
        if not self.computed:
            timesteps = torch.as_tensor(getattr(self.scheduler, "timesteps", ()))
            self.timesteps = (timesteps.flatten(1).amax(1) if timesteps.ndim > 1 else timesteps).tolist()
            self.start = self._first_index(timestep)
        elif not hasattr(self.scheduler, "step_index"):
            return self._index(timestep, self.start + len(self.computed)) - self.start
        return self._coming_step()

    def _first_index(self, timestep: Timestep) -> int:
        """img2img sets `begin_index`, or just leaves out the first timesteps."""
        for name in ("step_index", "begin_index"):
            if (index := getattr(self.scheduler, name, None)) is not None:
                return int(index)
        first = self._index(timestep, 0)  # of two equal timesteps, diffusers' counting schedulers take the second
        return self._index(timestep, first + 1) if hasattr(self.scheduler, "step_index") else first

    def _index(self, timestep: Timestep, expected: int) -> int:
        """The place of the nearest of `timesteps`, and of equal ones the nearest to what is `expected`."""
        if timestep is None or not self.timesteps:
            return len(self.computed) + self.start
        time = torch.as_tensor(timestep).max().item()
        if self.timesteps[expected : expected + 1] == [time]:
            return expected
        return min(range(len(self.timesteps)), key=lambda i: (abs(self.timesteps[i] - time), abs(i - expected)))

    def _strays(self, step: int) -> tuple[str, str] | None:
        """The code and the reason, if the loop cannot be followed to this step."""
        if not 0 <= len(self.computed) - step <= 1 or self.start + step >= len(self.timesteps):
            return "unfollowed_loop", "the loop does not take its `timesteps` in order, after `set_timesteps`"
        reason = self.loop and self.loop.lost(step)
        return ("repeated_timestep", reason) if reason else None

    def _answer(self, step: int, output: Any, arguments: trees.Arguments) -> object:
        if self.loop is None or self.source.speedup == 1:
            return output
        needed, sample = self.needs_model(step), sample_of(arguments)
        if stray := self._strays(step):
            self._fall_back(*stray)
        elif not torch.is_tensor(sample) or (needed and not torch.is_tensor(output)):
            self._fall_back("unfollowed_loop", "its `step` takes no output and `sample`")
        elif getattr(output, "requires_grad", False) and torch.is_grad_enabled():
            self._fall_back("gradients", "the output needs gradients, which a forecast lacks; or use torch.no_grad()")
        elif self.loop.follows(step, sample, arguments, lambda: self._start(sample, arguments)) and self.loop.driver:
            output = self.loop.answer(step, output if self.loop.driver.needs_model(step) else None, sample)
            self.held = max(self.held, self.loop.driver.nbytes)
        if output is None:
            raise ValueError("the step got None, but `needs_model` speaks only for latents of the first step's size")
        return output

    def _start(self, sample: torch.Tensor, arguments: trees.Arguments) -> Driver:
        timesteps, warn_once = self.timesteps[self.start :], self.notes.warn_once
        solver = schedulers.describe(self.scheduler, self.start, len(timesteps), arguments)
        size = sample_size(sample)
        if any(ranks.server_groups()):  # ranks must skip the same steps, also where their shards are uneven
            size = ranks.largest_on_server(size, sample.device)
        forecaster = self.source.forecaster(solver, size, plan_key(solver, scheduler=self.scheduler), warn_once)
        self.errors = forecaster.errors
        return Driver(forecaster, warn_once, [sum(time >= change for time in timesteps) for change in self.changes])

    def _fall_back(self, code: str, reason: str) -> None:
        self.loop = None
        self.notes.warn_once(code, f"Running {type(self.scheduler).__name__} without the cache: {reason}.")

    def report(self) -> list[CacheStats]:
        if not self.computed:
            return []
        stats = counted(type(self.scheduler).__name__, list(enumerate(map(float, self.computed))), self.notes)
        options = {"name": stats.name, "speedup": self.source.speedup}
        return [replace(stats, cache_options=options, forecast_errors=dict(self.errors), bytes_held=self.held)]
