"""Follow a generation under guidance parallelism: whether it is guided, and which call of its step the next one is."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cache_dit import trees
from cache_dit.caching.runtime.tracker import Tracker, time_of
from cache_dit.hooks import Call
from cache_dit.logger import Notes
from cache_dit.models import conventions
from cache_dit.models.protocols import Pipeline
from cache_dit.parallel.cfg import batches
from cache_dit.parallel.cfg.group import CFGGroup


class CFGState:
    """What a pipeline's denoisers have in common: the halves, and which call of its step the current one is."""

    def __init__(self, halves: CFGGroup, automatic: bool) -> None:
        self.halves, self.automatic, self.notes = halves, automatic, Notes()
        self._start(None)

    def _start(self, announced: Callable[[], bool] | None) -> None:
        self._announced, self._guided = announced, None if announced else not self.automatic
        self.in_pipeline, self.halves.waited = announced is not None, False
        self.serial = False  # whether the second call of a step has had to wait for the first
        self.tracker, self.position = Tracker[None](), -1
        self.branched = False  # whether any step has had a second call or an even batch

    @contextmanager
    def generation(self, pipe: Pipeline, arguments: trees.Arguments) -> Iterator[None]:
        self._start(lambda: _announces_guidance(pipe, arguments))
        try:
            with self.halves.scope():
                yield
                self.halves.finish()
            if self.position >= 0 and not self.branched and not self.automatic:
                self.notes.warn_once(
                    "cfg_unused", "No step had a second model call or an even batch, so cfg_size=2 gained nothing."
                )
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
        if position == 0:
            self.tracker.next_step()
        time = time_of(call, with_latents=not self.is_guided(call)) if position is None else None  # it can repeat
        counted = self.tracker.follow(time, None)
        self.position = position = counted if position is None else position
        self.branched = self.branched or position > 0 or len(batches.latents_of(call)) % 2 == 0
        if position == 1 and self.halves.waited:
            self.serial = True
            self.notes.warn_once(
                "cfg_serial",
                "The pipeline needs one guidance branch's output before it calls the next, so the halves of the ranks "
                "cannot work at the same time. Pass cfg_size=1.",
            )


def _announces_guidance(pipe: Pipeline, arguments: trees.Arguments) -> bool:
    """The ways in which diffusers' pipelines say that they will call the model twice in each step."""
    if scale := inspect.signature(type(pipe).__call__).parameters.get("true_cfg_scale"):
        negative = any(conventions.matches("negative", name) and x is not None for name, x in arguments.items())
        return negative and (arguments.get("true_cfg_scale", scale.default) or 0) > 1
    branches = getattr(getattr(pipe, "guider", None), "num_conditions", 1)
    return branches > 1 or bool(getattr(pipe, "do_classifier_free_guidance", False))
