"""How often the dial reads values on the host, each of which would wait for a GPU."""

import sys
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

import cache_dit
from tests.support.loops import Pipeline

READS = {"cpu", "item", "tolist", "equal", "allclose", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


class Reads(TorchFunctionMode):
    """Counts our own reads of tensors, by the scheduler's step."""

    def __init__(self, scheduler):
        super().__init__()
        self.scheduler, self.counts = scheduler, Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in READS and sys._getframe(1).f_globals["__name__"].startswith("cache_dit."):
            self.counts[self.scheduler.step_index or 0] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("speedup", [2, 4])
def test_after_the_first_step_a_computed_one_waits_once_and_a_skipped_one_never(speedup):
    pipe = cache_dit.enable_cache(Pipeline(), speedup=speedup)
    with Reads(pipe.scheduler) as reads, torch.no_grad():
        pipe(24)
    del reads.counts[0]
    _, *computed = cache_dit.summary(pipe, logging=False)[0].computed_steps
    assert list(reads.counts) == computed
    assert max(reads.counts.values()) <= 2  # the first two also look for an area that the model leaves fixed
    assert {reads.counts[step] for step in computed[2:]} == {1}
