"""Follow a pipeline's denoising loops from outside: a step is one `scheduler.step`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.caching.runtime.cohorts import BatchRun
from cache_dit.caching.runtime.conditions import Snapshot
from cache_dit.caching.runtime.run import MAX_CALLS, Policy
from cache_dit.caching.runtime.timesteps import Timestep, Timesteps, level
from cache_dit.caching.runtime.tracker import time_of
from cache_dit.hooks import Call, Handler, HookOrder
from cache_dit.logger import Notes
from cache_dit.models import conventions, internals, pipelines
from cache_dit.models.protocols import Pipeline, Scheduler

LATENT_EDIT = 0.25  # moving a sample by more of its norm starts another trajectory; masks do less
_UNSTEPPED = (
    "the pipeline did not step its scheduler, so its steps cannot be told apart; enable the cache on its model instead,"
    " with num_inference_steps=, or give each request's own scheduler to cache_dit.wrap_scheduler"
)


class PipelineRun(BatchRun):
    """One call of a pipeline, which may hold several loops."""

    fixed_prompt = True

    def __init__(self, pipe: Pipeline, models: Mapping[str, Module], policy: Policy, notes: Notes) -> None:
        self.pipe, self.models = pipe, models
        parts = pipelines.components(pipe)
        self.controlnets = {name: part for name, part in parts.items() if conventions.matches("controlnet", name)}
        self.times = Timesteps(None, None)  # the loop's, from its first `scheduler.step` on
        self.stepped = False  # whether the scheduler has taken the current step
        self.step_arguments: trees.Arguments = {}  # of `scheduler.step`, while `cache.step` runs
        self.followed = False  # whether it has taken any
        self._unstepped = 0  # how often the model's timestep has moved without it
        self._timestep: Timestep = None  # of its latest step
        self._timesteps: Any = None
        self._call_times: list[Snapshot] = []  # as the step's first call was given them
        self._unseen_steps = 0  # steps of the scheduler before any call of a model
        self._earlier_timesteps = getattr(self.scheduler, "timesteps", None)  # those of the call before
        super().__init__(policy, notes)

    @property
    def scheduler(self) -> Any:  # None, or any object, where the pipeline has no `Scheduler`
        return getattr(self.pipe, "scheduler", None)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Send this thread's or task's calls of the models, and steps of the schedulers, through this run."""
        handlers: dict[Module, Handler | None] = {
            **{part: functools.partial(self.call_controlnet, name) for name, part in self.controlnets.items()},
            **{model: functools.partial(self.call, name) for name, model in self.models.items()},
        }
        named = [part for name, part in vars(self.pipe).items() if conventions.matches("scheduler", name)]
        schedulers = filter(hooks.can_hook_step, [self.scheduler, *named])
        with hooks.scoped(HookOrder.STEPS, handlers), hooks.hook_step(self.on_step, schedulers):
            yield

    def review(self) -> None:
        """The pipeline's call has succeeded. If its loop went past us, say why."""
        name = next(iter(self.models))
        if not self._work:
            self.fall_back(
                "hidden_loop",
                f"no call of the {name} was seen. The pipeline calls {name}.forward(...), or runs it in another thread;"
                f" call {name}(...), and start threads with asyncio.to_thread or contextvars.copy_context().run",
            )
            self._work[name] = [(step, 1.0) for step in range(self._unseen_steps or self._steps_taken_elsewhere())]
        elif not self.followed:
            self.fall_back("unfollowed_loop", _UNSTEPPED)

    def _steps_taken_elsewhere(self) -> int:
        """The length of a loop that another thread has run during this call, as far as its scheduler shows it."""
        scheduler = self.scheduler
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is None or timesteps is self._earlier_timesteps:
            return 0
        if not hasattr(scheduler, "step_index"):
            return internals.num_timesteps(self.pipe) or len(timesteps)
        return int(scheduler.step_index - (getattr(scheduler, "begin_index", 0) or 0)) if scheduler.step_index else 0

    @property
    def reported_step(self) -> int:
        return self.total_steps + (0 if self.followed else self._unstepped)

    def advance(self, call: Call) -> None:
        scheduler, stepped, self.stepped = self.scheduler, self.stepped, False
        if stepped:
            self.next_step()
        timesteps, back = getattr(scheduler, "timesteps", None), self._rewound(call, self.step) if stepped else 0
        if timesteps is not self._timesteps or self.step == self.steps or back:
            if self.step != self.steps and 1 in (self.step, back):
                self.fall_back(
                    "repeated_timestep",
                    "the pipeline takes a step of its scheduler again, as it does to work on tiles; step it once, on"
                    " the joined tiles",
                )
            self.restart()
            self._timesteps, self.steps = timesteps, None
        if not self.calls and not hasattr(scheduler, "step_index"):
            self._call_times = _time_tensors(call)
        if not self.followed:
            self._count_unstepped(call)

    def _count_unstepped(self, call: Call) -> None:
        if call.target not in self.controlnets.values():
            self._unstepped += bool(self.see(time_of(call)))
        if self._unstepped > 1 and len(self.calls) == MAX_CALLS:  # these are not one step's calls
            self.fall_back("unfollowed_loop", _UNSTEPPED)

    def _rewound(self, call: Call, step: int) -> int:
        """By how many steps the pipeline has gone back since the scheduler's last one, if `step` should be next."""
        if hasattr(self.scheduler, "step_index"):
            return max(0, self.times.start + step - int(self.scheduler.step_index or self.times.start))
        times = _time_tensors(call)
        return int(0 < len(times) == len(self._call_times) and all(map(Snapshot.same, times, self._call_times)))

    def on_step(self, scheduler: Scheduler, arguments: trees.Arguments) -> object:
        """Let the cache replace the model's output, which is the first of the `arguments` to `scheduler.step`."""
        output, own = next(iter(arguments.values())), scheduler is self.scheduler
        if own and self._steps_on(arguments):
            self.fall_back("unfollowed_loop", "the pipeline takes several steps for one call of the model; take one")
        self._unseen_steps += own and not self._work
        if not (self._work if self.exact else any(branch.model in self.models for branch in self.calls)):
            return output
        sample = sample_of(arguments)
        if not isinstance(output, torch.Tensor) or not isinstance(sample, torch.Tensor) or self._timesteps is None:
            self.fall_back(
                "unfollowed_loop",
                f"{type(scheduler).__name__} has no `timesteps`, or its `step` takes no output and `sample`; enable the"
                " cache on the bare model instead, with num_inference_steps=",
            )
        elif not self.exact:
            if own and not self.stepped:
                self._locate(arguments.get("timestep"))
            self.step_arguments = arguments
            output = self.cache.step(scheduler, output, sample)
            self.step_arguments = {}
            if own and not self.step:
                self.samples = max(self.samples if self.stepped else 1, len(sample) if sample.ndim > 2 else 1)
        if own:
            self.stepped, self.followed, self._timestep = True, True, arguments.get("timestep")
        return output

    def _steps_on(self, arguments: trees.Arguments) -> bool:
        """Whether the scheduler takes a further step with no call of the model. One at the same timestep is none."""
        before, now = self._timestep, arguments.get("timestep")
        return self.stepped and now is not before and level(now) != level(before)

    def _locate(self, timestep: Timestep) -> None:
        """Find the loop's range in `scheduler.timesteps`: img2img drops the head, and `denoising_end` the tail."""
        if self.steps is None:
            self.times = Timesteps(self.scheduler, timestep)
            self.steps = min(self.times.left, internals.num_timesteps(self.pipe) or self.times.left)
            return
        counts = getattr(self.scheduler, "step_index", None) is not None  # if not, it reads the timestep on the host
        if not counts and self.times.step_at(timestep, self.step) != self.step:
            self.fall_back("unfollowed_loop", "the pipeline does not go through scheduler.timesteps; keep their order")

    def restart(self) -> None:
        super().restart()
        self._call_times = []

    def changes(self) -> list[int]:
        """The step at which Wan 2.2's second transformer takes over, if the pipeline has one."""
        ratio = getattr(getattr(self.pipe, "config", None), "boundary_ratio", None)
        return [] if ratio is None else [self.times.step_below(ratio * self.scheduler.config.num_train_timesteps)]

    def with_callbacks_hooked(self, kwargs: dict[str, object]) -> dict[str, object]:
        hooked = dict(kwargs)
        for name in ("callback_on_step_end", "callback"):
            if callable(callback := kwargs.get(name)):
                hooked[name] = functools.partial(self._call_back, callback)
                if hasattr(callback, "tensor_inputs"):  # pipelines read it only from their own callback classes
                    hooked[f"{name}_tensor_inputs"] = callback.tensor_inputs
        return hooked

    def _call_back(self, callback: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Run a user's callback, with the model uncached. Clear the history if it edits the latents or a mask."""
        offered = args[-1] if args and isinstance(args[-1], dict) else {}
        before = {name: t.clone() for name, t in offered.items() if torch.is_tensor(t) and name != "noise_pred"}
        latents = Snapshot(offered.get("latents"))
        unhooked = dict.fromkeys([*self.models.values(), *self.controlnets.values()])
        with hooks.scoped(HookOrder.STEPS, unhooked), hooks.hook_step(None):
            result = callback(*args, **kwargs)
        after = offered | (result if isinstance(result, dict) else {})
        if Snapshot(after.get("latents")).same(latents):  # so a callback that only reads costs no host sync
            before.pop("latents", None)
        for name, tensor in before.items():
            rows = _edited_rows(after.get(name), tensor, LATENT_EDIT if name == "latents" else 0, self.samples)
            if rows.any():
                self.clear_history(f"a callback changes `{name}`", rows)
                for branch in self.branches.values() if after.get(name) is offered[name] else ():
                    branch.conditions.overwritten(offered[name], tensor)
        return result


def sample_of(arguments: trees.Arguments) -> object:
    """The latents among the arguments of `scheduler.step`, or None."""
    if "sample" in arguments:
        return arguments["sample"]
    return next((x for x in list(arguments.values())[1:] if torch.is_tensor(x) and x.ndim > 1), None)


def _time_tensors(call: Call) -> list[Snapshot]:
    return [snapshot for snapshot in time_of(call) if torch.is_tensor(snapshot.value)]


def _edited_rows(now: object, before: torch.Tensor, tolerance: float, samples: int) -> torch.Tensor:
    """A mask, on the host, of the rows that have moved by over that share of their norm. No batch is one row."""
    if not isinstance(now, torch.Tensor) or now.shape != before.shape:
        return torch.tensor([True], device="cpu")
    rows = len(before) if samples > 1 and before.ndim > 1 else 1
    after, before = (each.to(before.device).float().reshape(rows, -1) for each in (now, before))
    return ((after - before).norm(dim=1) > tolerance * before.norm(dim=1)).cpu()
