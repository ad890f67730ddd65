"""Threads, long lives, copies and files."""

import copy
import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import diffusers
import pytest
import torch

import cache_dit
from tests.workflows import scenes
from tests.workflows.scenes import Scene
from tests.workflows.support import each_policy, enable, policy


def flux():
    return scenes.flux().given(num_inference_steps=8)


@pytest.mark.slow
@each_policy
def test_threads(name):
    base = enable(flux(), name)
    pipes = [type(base.pipe).from_pipe(base.pipe, scheduler=scenes.flow()) for _ in range(2)]
    assert all(pipe.transformer is base.pipe.transformer for pipe in pipes)
    requests = [base, enable(Scene(pipes[0], base.request | {"height": 48}), name), Scene(pipes[1], base.request)]
    alone, together = [scene(seed) for seed, scene in enumerate(requests)], threading.Barrier(3, timeout=60)
    assert alone[2].equal(flux()(2)) and not alone[0].equal(flux()(0))  # `from_pipe` does not hand a cache on

    def in_step(*args):
        together.wait()
        return args[-1]

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda seed: requests[seed](seed, callback_on_step_end=in_step), range(3))
        assert all(map(torch.equal, results, alone))


def live_tensors():
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


@pytest.mark.slow
@each_policy
def test_no_tensor_outlives_its_request(name):
    """With the collector off, so that not even a cycle may hold one. benchmarks/cost/leaks.py makes 500 requests."""
    scene, draw = enable(flux(), name), random.Random(0)

    def stop(pipe, step, t, tensors):
        if step == 4:
            pipe._interrupt = True
            if draw.random() < 0.5:
                raise KeyboardInterrupt
        return tensors

    expected = scene()
    gc.collect()
    gc.disable()
    try:
        before = live_tensors()
        for number in range(6):
            size, steps = draw.choice([16, 24]), draw.randint(6, 9)
            callback = stop if number % 3 else None
            with suppress(KeyboardInterrupt):
                scene(height=size, width=size, num_inference_steps=steps, callback_on_step_end=callback)
        assert live_tensors() <= before
    finally:
        gc.enable()
    assert scene().equal(expected)


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))], ids=["copy", "pickle"]
)
def test_copies(name, duplicate):
    scene = enable(flux(), name)
    twin = Scene(duplicate(scene.pipe), scene.request)
    expected = scene()
    cache_dit.disable_cache(scene.pipe)
    assert twin().equal(expected) and not scene().equal(expected)


def test_a_copy_of_the_scheduler_made_mid_run_steps_by_itself():
    scene, copies = enable(flux(), "steps"), []
    expected = scene()

    def look_ahead(pipe, step, t, tensors):
        copies.append(copy.copy(pipe.scheduler))
        if step < 7:
            copies[-1].step(tensors["latents"], t, tensors["latents"])
        return tensors

    assert scene(callback_on_step_end=look_ahead).equal(expected)
    assert {type(one) for one in (*copies, scene.pipe.scheduler)} == {diffusers.FlowMatchEulerDiscreteScheduler}


@each_policy
def test_save_pretrained(name, tmp_path):
    def files(scene, folder):
        scene()
        scene.pipe.save_pretrained(folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

    assert files(enable(flux(), name), tmp_path / "cached") == files(flux(), tmp_path / "plain") != {}


@each_policy
def test_del(name):
    scene = enable(flux(), name)
    scene()
    parts = [weakref.ref(part) for part in (scene.pipe, scene.pipe.transformer, scene.pipe.scheduler)]
    del scene
    gc.collect()
    assert [part() for part in parts] == [None] * 3


@each_policy
def test_a_failure_while_enabling_changes_nothing(name):
    scene = enable(flux(), "steps")
    expected = scene()
    with pytest.raises(ValueError, match="ranks"):
        cache_dit.enable_cache(
            scene.pipe, **policy(name, scene.pipe), parallelism_config=cache_dit.ParallelismConfig(ulysses_size=2)
        )
    assert scene().equal(expected)


def test_the_manuals_recipe_for_a_worker():
    page = (Path(__file__).parents[2] / "docs" / "servers.md").read_text(encoding="utf-8")
    scene = enable(flux(), "steps")
    pipe, request = scene.pipe, {k: v.bfloat16() if torch.is_tensor(v) else v for k, v in scene.request.items()}
    pipe.transformer.bfloat16()
    names, scheduler = {"cache_dit": cache_dit, "pipe": pipe}, pipe.scheduler
    exec(page.partition("## Threads")[2].partition("```python")[2].partition("```")[0], names)
    worker = names["worker"]
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert worker.transformer is pipe.transformer and worker.scheduler is not scheduler and pipe.scheduler is scheduler
    for each in (worker, pipe):
        each(**request | {"num_inference_steps": 12, "output_type": "latent"})
    assert [len(cache_dit.summary(each)[0].computed_steps) for each in (worker, pipe)] == [4, 6]
