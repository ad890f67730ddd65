"""Follow a bare model whose loop steps a scheduler that we were given, as if the two were a pipeline."""

import math
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from cache_dit import trees
from cache_dit.caching.bare.fingerprint import Fingerprint, is_sharded_by_caller
from cache_dit.caching.bare.run import BARE, BareRun
from cache_dit.caching.runtime.pipeline_run import PipelineRun
from cache_dit.caching.runtime.run import Policy
from cache_dit.hooks import Call
from cache_dit.logger import Notes
from cache_dit.models import internals
from cache_dit.models.protocols import Scheduler


class SchedulerRun(PipelineRun, BareRun):
    """One loop. No pipeline call marks its end, so each call of the model is checked against the scheduler."""

    def __init__(self, policy: Policy, notes: Notes, model: Module, scheduler: Scheduler) -> None:
        parts: Any = SimpleNamespace(scheduler=scheduler)
        models = weakref.WeakValueDictionary({BARE: model})  # the model holds this run
        super().__init__(parts, models, policy, notes)
        self._previews = False  # whether the loop has stepped its scheduler twice at one timestep

    def ends_before(self, call: Call, now: Fingerprint) -> bool:
        if getattr(self.scheduler, "timesteps", None) is not self._timesteps or self.reverses(now):
            return True
        if not self.stepped:
            return self.jumps(now)
        index = getattr(self.scheduler, "step_index", None)  # it is ahead if another thread has taken steps
        if self._rewound(call, self.step + 1) or (index or 0) > self.times.start + self.step + 1:
            return True
        if is_sharded_by_caller(call):  # its latents are not read
            return False
        if now.time is not None and now.time == self.time:  # a tie or a corrector, unless the loop began again
            return not any(now.distance(other) and (self.step or now.related(other).any()) for other in self.latest)
        return not self._is_next(now) and self.jumps(now)  # an ancestral sampler can renew most of the noise

    def _is_next(self, now: Fingerprint) -> bool:
        """Whether the model's time has changed in the same proportion as the scheduler's does at this step."""
        pair = self.times.values[self.times.start + self.step :][:2]
        if len(pair) != 2 or now.time is None or self.time is None:
            return False
        return math.isclose(now.time * pair[0], self.time * pair[1], rel_tol=0.02)

    def answer(self, call: Call, now: Fingerprint) -> object:
        self._unstepped = 0 if self.stepped else self._unstepped + bool(self.move_to(now.time))
        if self._unstepped > 2:
            self.fall_back(
                "unfollowed_loop",
                "the loop does not step the scheduler that enable_cache was given, in this thread; give it the one that"
                " is stepped, or num_inference_steps=",
            )
        if self.stepped:
            self.find_edits(now)
        return super().answer(call, now)

    def _count_unstepped(self, call: Call) -> None:
        """`answer` has done so, from the time that is already on the host."""

    def on_step(self, scheduler: Scheduler, arguments: trees.Arguments) -> object:
        output = next(iter(arguments.values()))
        if self._steps_on(arguments):  # the loop has handed over to another model
            self.finished = True
            self.restart()
        if self.finished and not self.calls:
            return output
        self._previews |= self.stepped
        answer = super().on_step(scheduler, arguments)
        if self.step + 1 == self.steps and not self.finished:
            self.finished = True
            self.clear_history()
            if not self._previews and isinstance(output, torch.Tensor):  # until then, this step may be taken again
                weakref.finalize(internals.view_base(output), self.restart)
        return answer
