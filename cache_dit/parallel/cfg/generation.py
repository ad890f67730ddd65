"""Follow a generation under guidance parallelism: whether it is guided, and which call of its step the next one is."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.hooks import Call
from cache_dit.logger import Notes
from cache_dit.models import conventions, registry
from cache_dit.models.protocols import Pipeline
from cache_dit.parallel.cfg import batches
from cache_dit.parallel.cfg.group import Halves


class Guidance:
    """What a pipeline's denoisers have in common: the halves, and which call of its step the current one is."""

    def __init__(self, halves: Halves, automatic: bool) -> None:
        self.halves, self.automatic, self.notes = halves, automatic, Notes()
        self._start(None)

    def _start(self, announced: Callable[[], bool] | None) -> None:
        self._announced, self._guided = announced, None if announced else not self.automatic
        self.in_pipeline, self.halves.waited = announced is not None, False
        self.serial = False  # whether the second call of a step has had to wait for the first
        self.position, self.last_calls = -1, 0  # how many calls the step before had
        self.branched = False  # whether any step has had a second call or an even batch
        self._first: list[Tensor] = []

    @contextmanager
    def generation(self, pipe: Pipeline, arguments: trees.Arguments) -> Iterator[None]:
        self._start(lambda: _announces_guidance(pipe, arguments))
        try:
            with self.halves.scope():
                yield
                self.halves.finish()
            if self.position >= 0 and not self.branched and not self.automatic:
                self.notes.warn_once("No step had a second model call or an even batch, so cfg_size=2 gained nothing.")
        finally:
            self._start(None)

    def is_guided(self, call: Call) -> bool:
        """Whether this generation is guided, as far as its first model call shows."""
        if self._guided is None:
            latents = batches.latents_of(call)
            doubled = len(latents) % 2 == 0 and batches.is_doubled(latents)
            self._guided = not self.automatic or doubled or bool(self._announced and self._announced())
        return self._guided

    def advance(self, call: Call, position: int | None) -> None:
        """Find the call's position in its step, unless a cache knows it. A wrong one costs only time."""
        roles = registry.lookup(call.target).arguments
        times = [value for name, value in call.arguments.items() if conventions.matches("time", name, roles)]
        now = [torch.as_tensor(x) for _, x in trees.leaves(times) if isinstance(x, Tensor | int | float)]
        if not now or not self.is_guided(call):  # timesteps can repeat
            now += trees.tensors(batches.latents_of(call)).values()
        if position is None:
            same = len(now) == len(self._first) and all(map(_equal, now, self._first))
            position = self.position + 1 if same else 0
        if not position:
            self._first, self.last_calls = now, self.position + 1
        self.position = position
        self.branched = self.branched or position > 0 or len(batches.latents_of(call)) % 2 == 0
        if position == 1 and self.halves.waited:
            self.serial = True
            self.notes.warn_once(
                "The pipeline needs one guidance branch's output before it calls the next, so the halves of the ranks "
                "cannot work at the same time. Pass cfg_size=1."
            )


def _announces_guidance(pipe: Pipeline, arguments: trees.Arguments) -> bool:
    """The ways in which diffusers' pipelines say that they will call the model twice in each step."""
    if scale := inspect.signature(type(pipe).__call__).parameters.get("true_cfg_scale"):
        negative = any(conventions.matches("negative", name) and x is not None for name, x in arguments.items())
        return negative and (arguments.get("true_cfg_scale", scale.default) or 0) > 1
    branches = getattr(getattr(pipe, "guider", None), "num_conditions", 1)
    return branches > 1 or bool(getattr(pipe, "do_classifier_free_guidance", False))


def _equal(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and a.device == b.device and torch.equal(a, b))
