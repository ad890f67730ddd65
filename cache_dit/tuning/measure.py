"""Make one seeded generation, or the start of one, and measure what it cost."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cache_dit import hooks, trees
from cache_dit.hooks import Call, HookOrder
from cache_dit.models import attention, conventions, internals, pipelines
from cache_dit.models.protocols import Pipeline, Scheduler
from cache_dit.optimize.trial import SeenEnough
from cache_dit.tuning.requests import SeededRequest

STAGES = ("text_encoder", "transformer", "vae")


@dataclass
class Measurement:
    pixels: torch.Tensor  # [batch, frames, C, H, W] in [0, 1], float32; an image is one frame
    seconds: float  # the whole call, text encoders and VAE included
    calls: int  # that entered the transformer
    peak_bytes: int
    stages: dict[str, float]  # seconds in each of `STAGES`


def generate(pipe: Pipeline, request: SeededRequest) -> Measurement:
    device = internals.execution_device(pipe)
    clock = _Clock(device)
    with ExitStack() as stack:
        readings = stack.enter_context(_memory(device))
        _time_stages(pipe, clock, stack)
        clock.switch("other")
        output = _call(pipe, request)
        clock.switch(None)
    pixels = _latents_as_pixels(output[0]) if gives_latents(request) else _as_pixels(output[0])
    stages = {name: clock.seconds[name] for name in STAGES}
    return Measurement(pixels, sum(clock.seconds.values()), clock.calls, max(readings), stages)


def input_shapes(pipe: Pipeline, request: SeededRequest) -> tuple[torch.Size, ...]:
    """Run the pipeline up to its denoiser, which it does not enter, and give the shapes that it passes to it."""
    shapes: list[torch.Size] = []

    def stop(call: Call) -> None:
        shapes.extend(tensor.shape for tensor in trees.tensors([call.args, call.kwargs]).values())
        raise SeenEnough

    with suppress(SeenEnough), hooks.scoped(HookOrder.STEPS, dict.fromkeys(pipelines.denoisers(pipe).values(), stop)):
        _call(pipe, request)
    return tuple(shapes)


def step_seconds(pipe: Pipeline, request: SeededRequest, count: int) -> list[float]:
    """How long each of the first `count` steps takes, or each step of a shorter loop. No cache may be on.

    Where the scheduler cannot be followed, each call of the model counts as a step.
    """
    device, scheduler = internals.execution_device(pipe), getattr(pipe, "scheduler", None)
    followed = [scheduler] if scheduler is not None and hooks.can_hook_step(scheduler) else []
    times: list[float] = []

    def tick() -> None:
        times.append(_now(device))
        if len(times) > count:
            raise SeenEnough

    def on_call(call: Call) -> object:
        if not times or not followed:
            tick()
        return call()

    def on_step(stepped: Scheduler, arguments: trees.Arguments) -> object:
        if stepped is scheduler:
            tick()
        return next(iter(arguments.values()))

    with (
        suppress(SeenEnough),
        hooks.scoped(HookOrder.STEPS, dict.fromkeys(pipelines.denoisers(pipe).values(), on_call)),
        hooks.hook_step(on_step, followed),
    ):
        _call(pipe, request)
    if len(times) < 2:
        raise ValueError("the pipeline's steps cannot be told apart, so they cannot be timed")
    return [after - before for before, after in itertools.pairwise(times)]


def gives_latents(request: SeededRequest) -> bool:
    return request.arguments.get("output_type") == "latent"


def _call(pipe: Any, request: SeededRequest) -> Any:
    """A pipeline tidies up only at the end of a call. If it does not get there, that is done here."""
    arguments = request.arguments | ({} if gives_latents(request) else {"output_type": "np"})
    parts: list[Any] = [part for model in pipelines.denoisers(pipe).values() for part in trees.submodules(model)]
    processors = {part: part.processor for part in parts if hasattr(part, "set_processor")}
    try:
        with _seeded(internals.execution_device(pipe), request.seed):
            return pipe(**arguments, generator=torch.Generator().manual_seed(request.seed))
    except BaseException:
        for part, processor in processors.items():  # perturbed-attention guidance swaps them
            if part.processor is not processor:
                part.set_processor(processor)
        if hasattr(pipe, "maybe_free_model_hooks"):  # an offloaded model would stay on the accelerator
            pipe.maybe_free_model_hooks()
        raise


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Some samplers take their noise from the global generators. The caller's state of those is put back."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for each in accelerators:
            torch.get_device_module(each).set_rng_state(torch.Generator(each).manual_seed(seed).get_state(), each)
        yield


def _as_pixels(output: Any) -> torch.Tensor:
    """From NumPy's layout, with the channels last."""
    pixels = torch.stack([torch.as_tensor(item) for item in output]).float().cpu()
    if pixels.ndim not in (4, 5) or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError("its output is neither images nor videos")
    pixels = pixels.movedim(-1, -3)
    return pixels if pixels.ndim == 5 else pixels[:, None]


def _latents_as_pixels(latents: torch.Tensor | np.ndarray) -> torch.Tensor:
    """As a pixel-space model's output is read, with -1 for black and 1 for white, but with nothing cut off."""
    pixels = torch.as_tensor(latents).float().cpu() / 2 + 0.5
    if pixels.ndim == 5:  # [batch, C, frames, H, W]
        return pixels.transpose(1, 2)
    return pixels[:, None] if pixels.ndim == 4 else pixels.reshape(len(pixels), 1, 1, -1, pixels.shape[-1])


def _now(device: torch.device) -> float:
    """The time, once the device has done what it was given."""
    torch.get_device_module(device).synchronize(*([] if device.type == "mps" else [device]))
    return time.perf_counter()


class _Clock:
    """Gives the time to one stage after another. It waits for the device only when the stage changes."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = dict.fromkeys((*STAGES, "other"), 0.0)
        self.calls = 0
        self._device, self._since = device, 0.0
        self._stage: str | None = None

    def switch(self, stage: str | None) -> None:
        if stage != self._stage:
            now = _now(self._device)
            if self._stage:
                self.seconds[self._stage] += now - self._since
            self._stage, self._since = stage, now

    def denoising(self, function: Callable[[Call], object], call: Call) -> object:
        """This stage lasts until another begins, so it holds the whole denoising loop."""
        self.calls += 1
        self.switch("transformer")
        return function(call)

    def timed(self, stage: str, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            self.switch(stage)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch("other")

        return call


def _time_stages(pipe: Pipeline, clock: _Clock, stack: ExitStack) -> None:
    """The clock takes the innermost of our hooks: a skipped call never gets there, and no compiled graph holds it."""
    handlers: dict[torch.nn.Module, hooks.Handler | None] = {}
    for name, part in pipelines.components(pipe).items():
        proceed = hooks.attached(part, HookOrder.WEIGHTS) or Call.__call__
        if conventions.matches("denoiser", name):
            handlers[part] = functools.partial(clock.denoising, proceed)
        elif conventions.matches("text_encoder", name):
            handlers[part] = clock.timed("text_encoder", proceed)
        elif conventions.matches("vae", name):
            for method in filter(functools.partial(hasattr, part), ("encode", "decode")):
                stack.enter_context(attention.set_on([part], method, clock.timed("vae", getattr(part, method))))
    stack.enter_context(hooks.scoped(HookOrder.WEIGHTS, handlers))


@contextmanager
def _memory(device: torch.device) -> Iterator[list[int]]:
    """Readings in bytes: the allocator's own peak where it keeps one, or else a sample every 20 ms."""
    backend = torch.get_device_module(device)
    readings: list[int] = []
    if hasattr(backend, "max_memory_allocated"):
        backend.reset_peak_memory_stats(device)
        yield readings
        readings.append(backend.max_memory_allocated(device))
        return
    import psutil  # not on `import cache_dit`

    read = getattr(backend, "driver_allocated_memory", lambda: psutil.Process().memory_info().rss)
    over = threading.Event()

    def sample() -> None:
        while not over.wait(0.02):
            readings.append(read())

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield readings
    finally:
        over.set()
    readings.append(read())
