"""Code that tells the step by counting its calls falls behind, and a note says so."""

import argparse
import functools
import io
import itertools
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import cache_dit
from cache_dit.caching.runtime import counters
from tests.support.loops import POLICIES, Pipeline


class Controller:
    step = 0

    def __call__(self, module, inputs, output):
        self.step += 1
        return output * (self.step < 10)


class Shared:
    step = 0

    def hook(self, module, inputs, output):
        Shared.step += 1
        output.mul_(Shared.step < 10)


class Processor(torch.nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def forward(self, x):
        self.state.counts["calls"] += 1
        return x


class Attention(torch.nn.Linear):
    def forward(self, x):
        return self.processor(super().forward(x))


def with_processor(block):
    block.attn = Attention(8, 8).requires_grad_(False)
    block.attn.processor = Processor(SimpleNamespace(counts={"calls": torch.zeros(())}))


def with_forward(block):
    calls, forward = itertools.count(), block.attn.forward
    block.attn.forward = lambda x: forward(x) * (next(calls) < 10)


def hook(make):
    return lambda block: block.attn.register_forward_hook(make())


def closure():
    step = 0

    def edit(module, inputs, output):
        nonlocal step
        step += 1
        return output * (step < 10)

    return edit


def by_length(seen, module, inputs, output):
    seen.append(None)
    return output * (len(seen) < 10)


def by_table(seen, module, inputs, output):
    seen.append(None)
    output *= 1 / len(seen)


def on_the_module(module, inputs, output):
    module.calls = getattr(module, "calls", 0) + 1
    return output * (module.calls < 10)


def in_attribute(state, start=0):
    def edit(module, inputs, output):
        state.calls += 1
        return output * (state.calls < 10)

    state.calls = start
    return edit


def in_vector(counts):
    def edit(module, inputs, output):
        counts[1] += 1
        return output * bool(counts[1] < 10)

    return edit


def by_iterator(steps):
    return lambda module, inputs, output: output * (next(steps) < 10)


class Nested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.controller = torch.nn.Module()
        self.controller.calls = 0

    def forward(self, module, inputs, output):
        self.controller.calls += 1
        return output * (self.controller.calls < 10)


COUNTING = {
    "cycle": hook(lambda: by_iterator(itertools.cycle(range(12)))),
    "generator": hook(lambda: by_iterator(step for step in range(99))),
    "array": hook(lambda: in_vector(np.zeros(3))),
    "tensor": hook(lambda: in_vector(torch.zeros(3))),
    "numpy number": hook(lambda: in_attribute(argparse.Namespace(), np.int64(0))),
    "thread": hook(lambda: in_attribute(threading.local())),
    "file": hook(lambda: in_attribute(ModuleType("editing"))),
    "submodule": hook(Nested),
    "object": hook(Controller),
    "class": hook(lambda: Shared().hook),
    "closure": hook(closure),
    "list": hook(lambda: functools.partial(by_length, [])),
    "in place": hook(lambda: functools.partial(by_table, [])),
    "module": hook(lambda: on_the_module),
    "processor": with_processor,
    "forward": with_forward,
}


def reasons(install, **policy):
    pipe = cache_dit.enable_cache(Pipeline(), **policy)
    install(pipe.transformer.blocks[1])
    pipe(12)
    stats = cache_dit.summary(pipe, logging=False)[-1]
    assert bool(stats.cached_steps) == (policy.get("speedup") != 1)
    return stats.reasons


@pytest.mark.parametrize("install", COUNTING.values(), ids=COUNTING)
def test_a_count_is_found_and_the_cache_stays(install):
    assert reasons(install, speedup=2) == ["counts_calls"]


@pytest.mark.parametrize("name", ["blocks", "layers"])
def test_every_policy_looks(name):
    assert reasons(hook(Controller), **POLICIES[name]) == ["counts_calls"]


def test_nothing_is_said_where_nothing_falls_behind():
    calls, log = [], io.StringIO()
    assert reasons(hook(lambda: lambda module, inputs, output: print(output.shape, file=log)), speedup=2) == []
    assert reasons(hook(Controller), speedup=1) == []
    assert reasons(hook(lambda: lambda module, inputs, output: 2 * output), speedup=2) == []
    assert reasons(hook(lambda: lambda *call: calls.append(call[-1][0])), speedup=2) == [] and calls


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_a_model_with_no_such_code_is_searched_once(policy, monkeypatch):
    searches, search = [], counters.foreign_code
    monkeypatch.setattr(counters, "foreign_code", lambda model: searches.append(model) or search(model))
    assert reasons(lambda block: None, **policy) == [] and len(searches) == 1
