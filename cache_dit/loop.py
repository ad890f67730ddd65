"""Follow a pipeline's denoising loops from outside: a step is one `scheduler.step`."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import Module

from cache_dit import gates, pipelines, trees
from cache_dit.gates import Call, Handler, Layer
from cache_dit.logger import Notes
from cache_dit.run import Policy, Run

_current: ContextVar["PipelineRun | None"] = ContextVar("cache_dit_run", default=None)
_lock = threading.Lock()


class PipelineRun(Run):
    """One call of a pipeline, which may hold several loops."""

    def __init__(self, pipe: Any, policy: Policy, notes: Notes) -> None:
        self.pipe = pipe
        self.models = pipelines.denoisers(pipe)
        self.assistants = {name: part for name, part in pipelines.parts(pipe).items() if "controlnet" in name}
        self.start = 0  # where in `scheduler.timesteps` the loop began
        self.stepped: list[Any] = []  # the schedulers that have taken the current step
        self.followed = False
        self._timesteps: Any = None
        super().__init__(policy, notes)

    def generate(self, call: Call) -> Any:
        handlers: dict[Module, Handler | None] = {
            **{part: functools.partial(self.assist, name) for name, part in self.assistants.items()},
            **{model: functools.partial(self.call, name) for name, model in self.models.items()},
        }
        with ExitStack() as stack:
            stack.enter_context(_running(self, handlers))
            for name, part in list(vars(self.pipe).items()):
                if "scheduler" in name and hasattr(part, "step"):
                    stack.enter_context(_watched(part))
            output = call.proceed(*call.args, **self._with_callbacks_watched(call.kwargs))
        if self.calls and not self.followed:
            self.give_up("the pipeline did not step its scheduler, so its steps cannot be told apart")
        return output

    def advance(self, call: Call) -> None:
        scheduler = getattr(self.pipe, "scheduler", None)
        if any(stepped is scheduler for stepped in self.stepped):
            self.stepped = []
            self.next_step()
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is not self._timesteps or self.step == self.steps:
            self.restart()
            self._timesteps, self.steps, self.stepped = timesteps, None, []

    def on_step(self, scheduler: Any, arguments: dict[Any, Any]) -> Any:
        """The guided output, the first of the `arguments` to `scheduler.step`, after the cache has had its say."""
        output, sample = next(iter(arguments.values())), arguments.get("sample")
        if self.exact or not any(branch.model in self.models for branch in self.calls):
            return output
        if not isinstance(output, torch.Tensor) or not isinstance(sample, torch.Tensor):
            self.give_up(f"{type(scheduler).__name__}.step does not take a model output and a `sample`")
            return output
        if scheduler is self.pipe.scheduler and self.steps is None:
            self.followed = True
            self.start, self.steps = self._extent(scheduler, arguments.get("timestep"))
        output = self.cache.step(scheduler, output, sample)
        self.stepped.append(scheduler)
        return output

    def _extent(self, scheduler: Any, timestep: Any) -> tuple[int, int]:
        """img2img cuts the schedule's head, often without `begin_index`, and `denoising_end` its tail."""
        timesteps = torch.as_tensor(scheduler.timesteps).cpu()
        start = getattr(scheduler, "step_index", None)
        start = getattr(scheduler, "begin_index", None) if start is None else start
        if start is None:
            first = torch.as_tensor(timesteps[0] if timestep is None else timestep).max().cpu()
            start = (timesteps.double() - first.double()).abs().argmin()
        left = len(timesteps) - int(start)
        return int(start), min(left, getattr(self.pipe, "_num_timesteps", None) or left)

    def _with_callbacks_watched(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        watched = dict(kwargs)
        for name in ("callback_on_step_end", "callback"):
            if callable(callback := kwargs.get(name)):
                watched[name] = functools.partial(self._call_back, callback)
                if hasattr(callback, "tensor_inputs"):  # pipelines read it only from their own callback classes
                    watched[f"{name}_tensor_inputs"] = callback.tensor_inputs
        return watched

    def _call_back(self, callback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A callback can change the prompt or the adapters with no change of shape. Its own model calls are exact."""
        offered = args[-1] if args and isinstance(args[-1], dict) else {}
        before = {name: t.clone() for name, t in offered.items() if _is_condition(name, t)}
        adapters = _adapters(self.models)
        with _running(None, dict.fromkeys([*self.models.values(), *self.assistants.values()])):
            result = callback(*args, **kwargs)
        after = offered | (result if isinstance(result, dict) else {})
        changed = (not torch.is_tensor(after.get(name)) or not t.equal(after[name]) for name, t in before.items())
        if adapters != _adapters(self.models) or any(changed):
            self.forget()
        return result


def _is_condition(name: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and name not in ("latents", "noise_pred")


def _adapters(models: dict[str, Module]) -> list[Any]:
    """The state of each LoRA layer and IP-Adapter."""
    names = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters", "scale")
    values = (vars(part)[name] for m in models.values() for part in m.modules() for name in names if name in vars(part))
    return [copy.copy(value) for value in values if not trees.tensors(value)]


@contextmanager
def _running(run: PipelineRun | None, handlers: dict[Module, Handler | None]) -> Iterator[None]:
    token = _current.set(run)
    try:
        with gates.gated(Layer.STEPS, handlers):
            yield
    finally:
        _current.reset(token)


class _WatchedStep:
    """Shadows one scheduler's `step`. A copy of the scheduler (LTX-2 makes one for audio) gets a watch of its own."""

    def __init__(self, scheduler: Any, shadowed: Any) -> None:
        self.scheduler, self.shadowed, self.users = scheduler, shadowed, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _WatchedStep, (self.scheduler, self.shadowed)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._step)  # pipelines look in it for `generator` and `eta`

    @property
    def _step(self) -> Callable[..., Any]:
        return self.shadowed or type(self.scheduler).step.__get__(self.scheduler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if run := _current.get():
            arguments = trees.by_name(type(self.scheduler).step, args, kwargs)
            output = run.on_step(self.scheduler, arguments)
            if args:
                args = (output, *args[1:])
            else:
                kwargs[next(iter(arguments))] = output
        return self._step(*args, **kwargs)


@contextmanager
def _watched(scheduler: Any) -> Iterator[None]:
    with _lock:
        watch = vars(scheduler).get("step")
        if not isinstance(watch, _WatchedStep):
            watch = vars(scheduler)["step"] = _WatchedStep(scheduler, watch)
        watch.users += 1
    try:
        yield
    finally:
        with _lock:
            watch.users -= 1
            if not watch.users:
                del vars(scheduler)["step"]
                if watch.shadowed:
                    vars(scheduler)["step"] = watch.shadowed
