"""Whose run `summary` reports, which override is in force, and what a cache leaves on its target."""

import asyncio
import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cache_dit
from tests.support.loops import POLICIES, TEXTS, Field, Pipeline, each_policy, sample_with


def stats(target):
    return cache_dit.summary(target, logging=False)[-1]


@pytest.fixture(params=["pipeline", "its transformer", "bare"])
def served(request):
    """A pipeline, and what to ask about its runs."""
    pipe = Pipeline()
    cache_dit.enable_cache(pipe.transformer if request.param == "bare" else pipe, speedup=2, scheduler=pipe.scheduler)
    return pipe, pipe if request.param == "pipeline" else pipe.transformer


def test_a_thread_gets_its_own_latest_run_or_else_anyones(served):
    pipe, target = served
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(pipe, 10).result()
        second.submit(pipe, 12).result()
        assert [pool.submit(stats, target).result().steps for pool in (first, second)] == [10, 12]
    assert stats(target).steps == 12


def test_a_task_gets_its_own_latest_run_or_else_anyones(served):
    pipe, target = served

    async def request(steps):
        pipe(steps)
        await asyncio.sleep(0)
        return stats(target).steps

    async def main():
        own = await asyncio.gather(request(10), request(12))
        await asyncio.to_thread(pipe, 14)
        return [*own, stats(target).steps]

    pipe(8)
    assert asyncio.run(main()) == [10, 12, 14]


def computed(pipe):
    pipe(24)
    return len(stats(pipe).computed_steps)


def streaming(speedup):
    with cache_dit.override(speedup=speedup):
        yield


@pytest.mark.parametrize("elsewhere", [False, True])
def test_ending_an_override_ends_no_other(elsewhere):
    pipe, stream = cache_dit.enable_cache(Pipeline(), speedup=2), streaming(4)
    next(stream)
    with cache_dit.override(speedup=3):
        if elsewhere:
            (thread := threading.Thread(target=stream.close)).start()
            thread.join()
        stream.close()
        assert computed(pipe) == 8
    assert computed(pipe) == 12 and not stats(pipe).notes


def test_an_override_that_another_task_has_closed_reaches_no_later_task():
    pipe = cache_dit.enable_cache(Pipeline(), speedup=2)

    async def stream():
        with cache_dit.override(speedup=4):
            yield computed(pipe)

    async def main():
        first = await anext(items := stream())
        await asyncio.create_task(items.aclose())  # as the event loop does with one that is dropped
        return first, await asyncio.to_thread(computed, pipe)

    assert asyncio.run(main()) == (6, 12) and not stats(pipe).notes


def test_a_task_that_outlives_its_override_says_so_once(served, caplog):
    pipe, target = served

    async def worker():
        pipe(24)
        pipe(24)
        return len(stats(target).computed_steps), stats(target).reasons

    async def main():
        with cache_dit.override(speedup=4):
            inside = await asyncio.create_task(worker())
            task = asyncio.create_task(worker())
        return inside, await task

    assert asyncio.run(main()) == ((6, []), (6, ["override_outlived"]))
    assert [record.reason for record in caplog.records] == ["override_outlived"]


@pytest.mark.parametrize("config", [*POLICIES.values(), {"cache_config": cache_dit.DBPruneConfig(Fn_compute_blocks=1)}])
@pytest.mark.parametrize("text", [1.0, torch.nan])
def test_statistics_are_plain_json(config, text):
    pipe = cache_dit.enable_cache(Pipeline(), **config)
    pipe.transformer.blocks[0].attn.bias *= text
    pipe(12)
    for entry in cache_dit.summary(pipe, logging=False):
        plain = entry.to_dict()
        assert json.loads(json.dumps(plain, allow_nan=False)) == plain
        assert (plain["computed_steps"], plain["speedup"]) == (entry.computed_steps, entry.speedup)


@each_policy
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_bare_model_shows_no_sign_of_a_cache(policy, duplicate):
    model = cache_dit.enable_cache(Field(), num_inference_steps=8, **policy)
    assert vars(duplicate(model)).keys() - {"compile"} == vars(Field()).keys() and model._is_cached
    cache_dit.disable_cache(model)
    assert vars(model).keys() == vars(Field()).keys()


@each_policy
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_pipelines_transformer_is_marked_only_inside_a_copy_of_the_pipeline(policy, duplicate):
    pipe = cache_dit.enable_cache(Pipeline(), **policy)
    assert vars(duplicate(pipe.transformer)).keys() == vars(Field()).keys()
    twin = duplicate(pipe)
    assert vars(twin.transformer).keys() == vars(pipe.transformer).keys() and twin.transformer._is_cached
    cache_dit.disable_cache(twin)
    assert vars(twin.transformer).keys() == vars(Field()).keys() and pipe.transformer._is_cached


def test_a_transformer_that_refers_to_its_pipeline_can_be_copied():
    pipe = cache_dit.enable_cache(Pipeline(), speedup=2)
    pipe.transformer.owner = pipe
    assert computed(copy.deepcopy(pipe.transformer).owner) == 12


@pytest.mark.parametrize("steps", [4, 20])
def test_a_pipeline_with_a_scheduler_for_each_request_is_told_to_wrap_those(steps):
    class Serving(Pipeline):
        def __call__(self):
            return sample_with(self.transformer, copy.deepcopy(self.scheduler), steps)

    pipe = cache_dit.enable_cache(Serving(), speedup=2)
    assert pipe().equal(Serving()()) and ["wrap_scheduler" in note for note in stats(pipe).notes] == [True]


def test_a_short_bare_loop_is_not_taken_for_a_distilled_models():
    pipe = Pipeline()
    cache_dit.enable_cache(pipe.transformer, num_inference_steps=5)
    pipe(20, start=5, stop=10)
    assert stats(pipe.transformer).reasons == ["few_steps"] and "distilled" not in stats(pipe.transformer).notes[0]


def test_the_transformer_may_be_a_class_attribute():
    class Shared(Pipeline):
        transformer = Field()

    pipe = Shared()
    del pipe.transformer
    assert computed(cache_dit.enable_cache(pipe, speedup=2)) == 12
    cache_dit.disable_cache(pipe)
    assert pipe(24).equal(Pipeline()(24))


def test_the_timestep_may_be_a_keyword():
    class Short(Field):
        def forward(self, x, t):
            return super().forward(x, t, TEXTS[0])[0]

    model, x = cache_dit.enable_cache(Short(), speedup=2, num_inference_steps=20), torch.randn(2, 8)
    for t in torch.linspace(1000, 50, 20):
        x = x - model(x, t=t) / 20
    assert len(stats(model).computed_steps) == 10
