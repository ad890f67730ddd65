"""Compilation and "auto" beside each kind of parallelism, enabled before it or after."""

import pytest

import cache_dit
from benchmarks.launch import on_ranks
from cache_dit import optimize
from cache_dit.models import attention, internals
from cache_dit.optimize import kernels
from tests.optimize.support import BACKENDS_BREAK_GRAPHS, LAYOUTS, OLD_TORCH, Graphs, close, graphs_for, picture, short

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("layout", "parallel_first"), [("ulysses", True), ("ring", False), ("cfg", False), ("shard_weights", True)]
)
def test_the_picture_is_that_of_one_process(layout, parallel_first):
    pipe = cache_dit.enable_cache(short("wan"), speedup=2)
    expected, backend = picture(pipe, 6), None if BACKENDS_BREAK_GRAPHS else "auto"

    def work(rank):
        graphs = Graphs()
        changes = [
            lambda: cache_dit.enable_parallelism(pipe, **LAYOUTS[layout]),
            lambda: cache_dit.enable_cache(pipe, speedup=2, compile=graphs.options, attention_backend=backend),
        ]
        for change in changes if parallel_first else reversed(changes):
            change()
        assert close(picture(pipe, 6), expected, 1e-3) and set(optimize.notes(pipe).values()) <= {OLD_TORCH}
        return graphs.made, graphs.runs

    assert all(1 <= made <= 2 * graphs_for(2) and runs >= 6 for made, runs in on_ranks(2, work))


def test_ring_refuses_a_backend_that_gives_no_log_sum_exp(monkeypatch):
    pipe = short()
    monkeypatch.setitem(internals.attention_backends(), attention.backends()["flex"], lambda query, **_: query)

    def work(rank):
        cache_dit.enable_parallelism(pipe, ring_size=2)
        with pytest.raises(ValueError, match=r"'flex'.*log-sum-exp"):
            cache_dit.enable_cache(pipe, attention_backend="flex")
        return optimize.applied(pipe)

    assert on_ranks(2, work) == [{}, {}]


@pytest.mark.parametrize("name", ["AUTO", "_Native_Math"])
def test_with_a_parallelism_config_a_backend_may_be_named_in_any_case(name):
    pipe, ring = short(), cache_dit.ParallelismConfig(ring_size=2)
    expected = picture(pipe)

    def work(rank):
        cache_dit.enable_cache(pipe, parallelism_config=ring, attention_backend=name)
        return close(picture(pipe), expected)

    assert on_ranks(2, work) == [True, True]


def test_ranks_that_time_the_backends_differently_still_agree(monkeypatch):
    pipe = short()
    expected = picture(pipe)

    def work(rank):
        times = [
            {"native": 9, "_native_flash": 1, "_native_math": 3},
            {"native": 9, "_native_flash": 8, "_native_math": 2},
        ]
        monkeypatch.setattr(kernels.AttentionSample, "seconds", lambda _, name, __: times[rank].get(name, 99))
        cache_dit.enable_cache(pipe, attention_backend="auto")
        picture(pipe)
        assert close(picture(cache_dit.enable_parallelism(pipe, ulysses_size=2)), expected)
        return optimize.applied(pipe)["attention_backend"]

    assert on_ranks(2, work) == ["_native_math"] * 2
