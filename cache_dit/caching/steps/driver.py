"""Drive a forecaster through one denoising loop. Pipelines, bare models and both wrappers all do it through this."""

from collections.abc import Callable, Iterable

import torch

from cache_dit import trees
from cache_dit.caching.forecast import thinned
from cache_dit.caching.steps.fixed import FixedElements
from cache_dit.caching.steps.forecaster import Forecaster
from cache_dit.caching.steps.schedule import with_steps
from cache_dit.caching.steps.schedulers import IMAGE, OPTIONS
from cache_dit.logger import Warn

Branches = Iterable[torch.Tensor]  # the outputs that guidance has combined, which a plan reads


class Driver:
    """At each step ask `needs_model`, and give the solver what `answer` returns. It knows no pipeline or model.

    `changes` are the steps at which the model is known to become another function. Each is computed, in place of the
    nearest step of the schedule, and starts a new history.
    """

    def __init__(self, forecaster: Forecaster, warn_once: Warn, changes: Iterable[int] = ()) -> None:
        self.forecaster, self._warn_once = forecaster, warn_once
        self._changes = frozenset(step for step in changes if 0 < step < forecaster.solver.steps)
        self._fixed = FixedElements(forecaster.solver)
        self.latest, self._altered = -1, False  # the last step that was answered, and whether with a weighted sum
        self.computed = with_steps(forecaster.computed, self._changes)

    @property
    def computed(self) -> frozenset[int]:
        """The steps that run the model. Those still to come may be changed."""
        return self.forecaster.computed

    @computed.setter
    def computed(self, steps: frozenset[int]) -> None:
        self.forecaster.computed = steps

    @property
    def nbytes(self) -> int:
        return self.forecaster.nbytes + self._fixed.nbytes

    def needs_model(self, step: int) -> bool:
        return step in self.computed or not self.forecaster.has_history

    def answer(
        self, step: int, output: torch.Tensor | None, sample: torch.Tensor, branches: Branches = ()
    ) -> torch.Tensor:
        """The forecast if `output` is None, with no host sync, and otherwise `output` with its share of the repayment.

        That is `output` itself while there is nothing to repay. A step that is taken again gets the same answer.
        """
        if output is not None and step != self.latest:
            answer = self._observe(step, output, sample, branches)
        elif output is not None and not self._altered:
            answer = output
        else:
            answer = self.forecaster.forecast(step, sample)
        self.latest, self._altered = step, answer is not output
        return self._fixed.restore(step, answer, sample) if self._altered else answer

    def _observe(self, step: int, output: torch.Tensor, sample: torch.Tensor, branches: Branches) -> torch.Tensor:
        if step in self._changes:
            self.forecaster.forget()
        answer = self.forecaster.observe(step, output, sample, branches)
        if self.forecaster.has_history:  # it keeps none where every step is computed
            self._fixed.observe(step, output, sample)
        if step == max(self.computed) and (advice := self.forecaster.advice()):
            self._warn_once("forecasts_missed", advice)
        return answer


class SchedulerDriver:
    """Gives the driver that call of `scheduler.step` which takes the step.

    A loop may make several at one timestep: for a preview, or to turn an output into an image, as Cosmos 1 does.
    Step 0 shows which call counts: one that is given the predicted image, or else the one with the most latents.
    Of equal ones, it is that with the most options, since a preview needs no `eta`.
    Calls like it get one answer, and must have one output. Others are left alone.
    """

    def __init__(self) -> None:
        self.driver: Driver | None = None
        self._form, self._options = (False, 0), 0  # of the call that counts
        self._step, self._output = -1, torch.empty(0)  # the last computed step, and a few numbers of its output
        self._ambiguous = False

    def follows(self, step: int, sample: torch.Tensor, arguments: trees.Arguments, start: Callable[[], Driver]) -> bool:
        """Whether this call counts. If it is the first to do so, `start` makes the driver."""
        form = arguments.get(IMAGE) is not None, sample.numel()
        if not step:
            options = sum(bool(arguments.get(name)) for name in OPTIONS)
            if (form, options) > (self._form, self._options):
                self._form, self._options = form, options
                self.driver, self._step, self._ambiguous = start(), -1, False
        return form == self._form

    def answer(
        self, step: int, output: torch.Tensor | None, sample: torch.Tensor, branches: Branches = ()
    ) -> torch.Tensor:
        """`Driver.answer`, for a call that counts."""
        assert self.driver is not None
        if output is not None:
            if step != self._step:
                self._step, self._output = step, thinned(output)
            elif not _alike(thinned(output), self._output):
                self._ambiguous = True
                return output
        return self.driver.answer(step, output, sample, branches)

    def lost(self, step: int) -> str | None:
        """Why no step can be skipped from this one on, if that is so."""
        if self._ambiguous:
            return "the scheduler takes one step several times with different outputs, as it does to work on tiles"
        if self.driver and step > self.driver.latest + 1:
            return "the loop leaves out one of its scheduler's steps, or its latents change their size"
        return None


def _alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they are equal, up to a change of dtype."""
    return a.shape == b.shape and torch.allclose(a, b.to(a), rtol=0.01, atol=1e-6, equal_nan=True)
