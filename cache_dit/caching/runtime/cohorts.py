"""Give edited samples a history of their own, so that their batch-mates keep the pictures that they would have had."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from cache_dit import trees
from cache_dit.caching.runtime.run import Branch, Cache, Run
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.hooks import Call
from cache_dit.models.protocols import Scheduler

_Answer = TypeVar("_Answer")
_MOST_COPIES = 3  # of the samples in one batch, for guidance


class BatchRun(Run):
    """A run that can forget some samples and not the others, unless its cache works inside the model."""

    samples = 1  # in the batch, not counting copies for guidance

    def forget(self, branches: Sequence[Branch], rows: torch.Tensor | None = None) -> None:
        edited = None if rows is None or self.cache.stores_activations or self.exact else _resized(rows, self.samples)
        if edited is None or edited.all():
            return super().forget(branches)
        if not isinstance(self.cache, _Cohorts):
            self.cache = _Cohorts(self.cache, list(self.branches.values()), self.samples)
        return self.cache.forget(branches, edited)


@dataclass(eq=False)
class _Cohort:
    cache: Cache  # it follows the whole batch
    samples: torch.Tensor  # a mask, on the host, of those for which its answers count


class _Cohorts(Cache):
    """A cache for each set of samples that were edited at the same steps. The model runs once, if any of them asks.

    A branch's memory holds a twin of that branch for each cohort, so clearing it clears them all.
    """

    def __init__(self, cache: Cache, branches: Sequence[Branch], samples: int) -> None:
        super().__init__(cache.run)
        self.cohorts = [_Cohort(cache, torch.ones(samples, dtype=torch.bool, device="cpu"))]
        for branch in branches:
            branch.memory = {self.cohorts[0]: replace(branch)}

    def forget(self, branches: Sequence[Branch], edited: torch.Tensor) -> None:
        """Drop what these branches hold for the `edited` samples."""
        for cohort in list(self.cohorts):
            own = _resized(edited, len(cohort.samples))
            own = cohort.samples if own is None else cohort.samples & own
            if own.equal(cohort.samples):
                for branch in branches:
                    branch.memory.pop(cohort, None)
            elif own.any():
                cohort.samples = cohort.samples & ~own
                self.cohorts.append(_Cohort(cohort.cache.fork(), own))

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        once = _sharing(call, [])
        results = [each.cache.call(once, _twin(branch, each)) for each in self.cohorts]
        outputs, works = zip(*results, strict=True)
        latents = next(iter(call.arguments.values()), None)
        whole = max(reversed(results), key=lambda result: result[1])[0]  # computed, or forecast from after all edits
        return self._merged(outputs, whole, latents) if isinstance(latents, torch.Tensor) else whole, max(works)

    def call_controlnet(self, call: Call, branch: Branch) -> object:
        """The computed output, if any cohort's model is to run and so needs it."""
        computed: list[object] = []
        outputs = [each.cache.call_controlnet(_sharing(call, computed), _twin(branch, each)) for each in self.cohorts]
        return (computed or outputs)[-1]

    def step(self, scheduler: Scheduler, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        answers = [each.cache.step(scheduler, output, sample) for each in self.cohorts]
        return self._merged(answers, answers[-1], sample)

    def _merged(self, answers: Sequence[_Answer], whole: _Answer, latents: torch.Tensor) -> _Answer:
        """`whole`, with each sample from its own cohort's answer, in each tensor that has the batch of `latents`."""

        def merge(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
            for cohort, answer in zip(self.cohorts, answers, strict=True):
                own = trees.tensors(answer).get(path, tensor)
                batched = own is not tensor and own.shape == tensor.shape and own.shape[:1] == latents.shape[:1]
                if batched and (rows := _resized(cohort.samples, len(own))) is not None:
                    rows = rows.to(own.device, non_blocking=True).view(-1, *[1] * (own.ndim - 1))
                    tensor = torch.where(rows, own, tensor)
            return tensor

        return trees.map_tensors(merge, whole)

    def restart(self) -> None:
        self.run.cache = self.cohorts[0].cache
        self.run.cache.restart()

    def nbytes(self) -> int:
        return sum(each.cache.nbytes() for each in self.cohorts)

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        return self.cohorts[0].cache.report(model, stats)


def _resized(chosen: torch.Tensor, rows: int) -> torch.Tensor | None:
    """A mask of samples for `rows` rows, where either batch holds copies of the other in a row. None if neither can."""
    fewer, more = sorted((len(chosen), rows))
    if not fewer or more % fewer or more // fewer > _MOST_COPIES:
        return None
    return chosen.repeat(rows // fewer) if rows == more else chosen.view(-1, rows).any(0)


def _twin(branch: Branch, cohort: _Cohort) -> Branch:
    return branch.memory.setdefault(cohort, replace(branch, memory={}))


def _sharing(call: Call, computed: list[object]) -> Call:
    """`call`, which is made only if its output is not in `computed` yet."""

    def proceed(*_: object, **__: object) -> object:
        computed[:] = computed or [call()]
        return computed[0]

    return replace(call, proceed=proceed)
